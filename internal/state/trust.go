package state

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/link/servercert"
)

var errNotWhole = errors.New("a CA of the chain has no CRL")

// Trust is the chain with a CRL for each of its CAs, ready to serve. It never
// changes once made.
type Trust struct {
	Chain *ca.Chain
	// Issuers are the CAs whose leaves are ours. The first signs new ones.
	Issuers []*x509.Certificate
	// EarlyHosts are the certnames that the second of the Issuers signs for, ahead of its activation.
	EarlyHosts []string
	// Succession leads from the first issuer to the one that signs now; see package peerid.
	Succession []*x509.Certificate
	// ClientCAs holds the Issuers. A root above them may have other children.
	ClientCAs *x509.CertPool
	// issued has the issuer of each certificate that was shown lately, by the certificate's SHA-256.
	issued *lru.Cache[[sha256.Size]byte, *x509.Certificate]
	// Bundle and CRLs are PEM, in the same order.
	Bundle Document
	CRLs   CRLText
	// Lists are the CRLs by issuer id.
	Lists      map[string]*List
	Generation uint64
}

// SignerFor returns the CA that signs a host's next certificate.
func (t *Trust) SignerFor(certname string) *x509.Certificate {
	if slices.Contains(t.EarlyHosts, certname) {
		return t.Issuers[len(t.Issuers)-1]
	}
	return t.Issuers[0]
}

// Pin returns the pin of the fleet's first CA, which names all that followed it.
func (t *Trust) Pin() peerid.Pin {
	if len(t.Succession) > 0 {
		return peerid.PinOf(t.Chain.Root(), t.Succession[0])
	}
	return peerid.PinOf(t.Chain.Root(), t.Issuers[0])
}

// RootFingerprint is the pin as users see it.
func (t *Trust) RootFingerprint() string {
	pin := t.Pin()
	return hex.EncodeToString(pin[:])
}

// IssuesLeaves reports whether id is that of a CA whose key signs certificates and CRLs at the authority.
func (t *Trust) IssuesLeaves(id string) bool {
	return slices.ContainsFunc(t.Issuers, func(cert *x509.Certificate) bool { return ca.IssuerID(cert) == id })
}

// OwnCRLs returns the CRLs of those CAs, in DER.
func (t *Trust) OwnCRLs() (crls [][]byte) {
	for _, issuer := range t.Issuers {
		crls = append(crls, t.Lists[ca.IssuerID(issuer)].Raw())
	}
	return crls
}

// IssuanceOf returns the record of a certificate of this chain, or nil.
func (t *Trust) IssuanceOf(v *View, cert *x509.Certificate) *pb.Issuance {
	issuer := t.Chain.IssuerOf(cert)
	if issuer == nil {
		return nil
	}
	return v.Issuance(ca.IssuerID(issuer), cert.SerialNumber.Bytes())
}

// ForListener returns what a listener needs of t, which may be nil.
func (t *Trust) ForListener() servercert.Trust {
	if t == nil {
		return servercert.Trust{}
	}
	return servercert.Trust{Chain: t.Chain, Signer: t.Issuers[0], Succession: t.Succession, ClientCAs: t.ClientCAs, Verify: t.Verify}
}

// ServerNames returns those of a frontend's names that the CA which signs now may certify.
func (t *Trust) ServerNames(frontend *pb.Grant) ca.AltNames {
	return t.Chain.Permitted(t.Issuers[0], ca.SortAltNames(append([]string{frontend.GetName()}, frontend.GetAltNames()...)))
}

// Trust returns the latest whole chain, or nil if there has been none.
func (db *DB) Trust() *Trust { return db.trust.Load() }

// TrustChanged returns a channel that is closed when Trust next changes.
func (db *DB) TrustChanged() <-chan struct{} { return db.trustChanged.Next() }

// Chain returns the CA certificates.
func (v *View) Chain() *pb.Chain { return get[pb.Chain](v, chainKey) }

// PutChain replaces the CA certificates. Each needs a CRL by the end of the transaction.
func (tx *Tx) PutChain(chain *pb.Chain) { tx.record(&pb.Record{Value: &pb.Record_Chain{Chain: chain}}) }

func (db *DB) reloadTrust(ctx context.Context) (err error) {
	db.trustMu.Lock()
	defer db.trustMu.Unlock()
	defer func() { db.trustStale.Store(err != nil) }()

	var next *Trust
	if err := db.View(ctx, func(v *View) (err error) {
		v.prefetch([]string{chainKey, crlsKey})
		chain := v.Chain()
		if chain == nil {
			return nil
		}
		// A replica that is catching up holds the chain or the CRLs ahead of the other for a moment.
		if next, err = v.newTrust(chain, v.StoredCRLs()); err != nil && !errors.Is(err, errNotWhole) {
			return fmt.Errorf("%w: the CA chain: %w", ErrDamaged, err)
		}
		return nil
	}); err != nil || next == nil {
		return err
	}
	db.trust.Store(next.datedFrom(db.Trust(), db.now()))
	db.trustChanged.Broadcast()
	return nil
}

func (v *View) newTrust(chain *pb.Chain, crls *pb.CRLSet) (_ *Trust, err error) {
	t := &Trust{Bundle: Document{PEM: chain.GetBundle()}, EarlyHosts: chain.GetEarlyHosts(), Lists: map[string]*List{}, Generation: crls.GetGeneration()}
	if err := t.setChain(chain, v.known); err != nil {
		return nil, err
	}
	for _, cert := range t.Chain.Certificates() {
		id := ca.IssuerID(cert)
		crl := findCRL(crls.GetCrls(), id)
		if crl == nil {
			return nil, errNotWhole
		}
		if t.Lists[id], err = v.list(crl); err != nil {
			return nil, err
		}
	}
	t.CRLs = textOf(t)
	// Each page has been checked against the set, so under the same bundle the text is the authority's.
	if told := crls.GetText(); told != nil {
		if digest := sha256.Sum256(t.Bundle.PEM); bytes.Equal(digest[:], told.GetBundleDigest()) {
			t.CRLs.digest = told.GetDigest
		}
	}
	return t, nil
}

// setChain keeps the parsed chain of previous if it still holds, so that users
// of a Trust can tell by the pointer that only the CRLs changed.
func (t *Trust) setChain(chain *pb.Chain, previous *Trust) (err error) {
	if previous != nil && previous.hasChain(chain) {
		t.Chain, t.Issuers, t.Succession = previous.Chain, previous.Issuers, previous.Succession
		t.ClientCAs, t.issued = previous.ClientCAs, previous.issued
		return nil
	}
	if t.Chain, err = ca.ParseChain(chain.GetBundle()); err != nil {
		return err
	}
	if t.Succession, err = x509.ParseCertificates(slices.Concat(chain.GetSuccession()...)); err != nil {
		return err
	}
	if t.issued, err = lru.New[[sha256.Size]byte, *x509.Certificate](shownCertificates); err != nil {
		return err
	}
	t.ClientCAs = x509.NewCertPool()
	for _, id := range chain.GetIssuerIds() {
		issuer := t.Chain.Find(id)
		if issuer == nil {
			return fmt.Errorf("issuer %s is not in the bundle", id)
		}
		t.Issuers = append(t.Issuers, issuer)
		t.ClientCAs.AddCert(Anchor(issuer))
	}
	if len(t.Issuers) == 0 {
		return errors.New("it has no issuer")
	}
	return nil
}

func (t *Trust) hasChain(chain *pb.Chain) bool {
	return bytes.Equal(t.Bundle.PEM, chain.GetBundle()) && slices.Equal(t.issuerIDs(), chain.GetIssuerIds()) &&
		len(t.Succession) == len(chain.GetSuccession())
}

func (t *Trust) issuerIDs() []string {
	ids := make([]string, len(t.Issuers))
	for i, issuer := range t.Issuers {
		ids[i] = ca.IssuerID(issuer)
	}
	return ids
}

// datedFrom dates each text by when this process first served it.
func (t *Trust) datedFrom(previous *Trust, now time.Time) *Trust {
	previous = cmp.Or(previous, &Trust{})
	t.Bundle, t.CRLs = t.Bundle.after(previous.Bundle, now), t.CRLs.after(previous.CRLs, now)
	return t
}

// Document is a text that clients fetch, with the time from which this process served it.
type Document struct {
	PEM    []byte
	Since  time.Time
	digest []byte
}

// Digest returns the SHA-256 of a text of a Trust.
func (d Document) Digest() []byte { return d.digest }

// ChangedAfter reports whether a client that fetched at t may have another text than the one whose serving began
// at since. If the clock has been set meanwhile, since is off by as much, so the time that has elapsed counts as well.
func ChangedAfter(since, t time.Time) bool {
	now := time.Now()
	return since.After(t) || now.Round(0).Sub(t)-now.Sub(since) > time.Second
}

// after readies a text to be served from now on, unless it is the same as previous.
// The time of signing would be too early: a client may have fetched the old text since.
func (d Document) after(previous Document, now time.Time) Document {
	if bytes.Equal(previous.PEM, d.PEM) {
		return previous
	}
	digest := sha256.Sum256(d.PEM)
	return Document{d.PEM, now, digest[:]}
}

// Peer is the other end of a connection. The zero Peer showed no certificate.
type Peer struct {
	Certificate *x509.Certificate
	// Issuance is nil for a certificate of our CA that is not on record, as
	// after an import from an incomplete directory.
	Issuance *pb.Issuance
}

// Identify returns the peer of a TLS connection. It fails if the peer's
// certificate is revoked or expired, which Go's TLS stack never checks again,
// so it must be called for every request.
func (db *DB) Identify(ctx context.Context, conn *tls.ConnectionState) (Peer, error) {
	if conn == nil || len(conn.PeerCertificates) == 0 {
		return Peer{}, nil
	}
	cert := conn.PeerCertificates[0]
	if len(conn.VerifiedChains) > 0 && len(conn.VerifiedChains[0]) > 1 && db.Trust().issuerOf(cert) == nil {
		// After a restore, the handshake lets in the holders under a CA that the backup lacks.
		forgotten := db.View(ctx, func(v *View) error { return v.checkNotForgotten(cert, conn.VerifiedChains[0][1], false) })
		return Peer{}, cmp.Or(forgotten, errForeign(cert))
	}
	return db.Recognize(ctx, cert)
}

// shownCertificates is how many signatures need not be checked again with each request: one for each connection of a full port.
const shownCertificates = 8192

// issuerOf returns the one of the Issuers that issued a leaf, or nil. Serials are
// on record without a sign, so nothing could say that a negative one is revoked.
func (t *Trust) issuerOf(cert *x509.Certificate) *x509.Certificate {
	if t == nil || cert.IsCA || cert.SerialNumber.Sign() < 0 {
		return nil
	}
	hash := sha256.Sum256(cert.Raw)
	if issuer, ok := t.issued.Get(hash); ok {
		return issuer
	}
	i := slices.IndexFunc(t.Issuers, func(issuer *x509.Certificate) bool { return ca.IssuedBy(cert, issuer) })
	if i < 0 {
		return nil
	}
	t.issued.Add(hash, t.Issuers[i])
	return t.Issuers[i]
}

// Verify is a handshake's check of a host's certificate. It takes what OpenSSL does,
// where crypto/tls would refuse the hosts of many an imported CA.
func (t *Trust) Verify(cert *x509.Certificate, purpose x509.ExtKeyUsage, now time.Time) error {
	issuer := t.issuerOf(cert)
	switch {
	case issuer == nil:
		return x509.UnknownAuthorityError{Cert: cert}
	case ca.SignedWithSHA1(cert):
		return x509.InsecureAlgorithmError(x509.SHA1WithRSA)
	default:
		return cmp.Or(ca.CheckUse(cert, purpose, now), ca.CheckUse(issuer, purpose, now))
	}
}

// Anchor returns a CA with no more than crypto/tls needs to know the certificates that we issue.
// They keep to its constraints by OpenSSL's rules, which are not Go's.
func Anchor(issuer *x509.Certificate) *x509.Certificate {
	return &x509.Certificate{
		Raw: issuer.Raw, RawSubjectPublicKeyInfo: issuer.RawSubjectPublicKeyInfo,
		RawSubject: issuer.RawSubject, Subject: issuer.Subject, SubjectKeyId: issuer.SubjectKeyId,
		PublicKey: issuer.PublicKey, PublicKeyAlgorithm: cmp.Or(issuer.PublicKeyAlgorithm, x509.RSA),
		NotBefore: issuer.NotBefore, NotAfter: issuer.NotAfter,
	}
}

// Recognize is Identify for a certificate that was shown to someone else.
func (db *DB) Recognize(ctx context.Context, cert *x509.Certificate) (Peer, error) {
	issuer := db.Trust().issuerOf(cert)
	if issuer == nil {
		return Peer{}, errForeign(cert)
	}
	issuerID := ca.IssuerID(issuer)
	if db.now().After(cert.NotAfter) {
		return Peer{}, errkind.Unauthenticated.Errorf("the certificate of %q expired on %s; enrol again", cert.Subject.CommonName, cert.NotAfter.Format(time.DateOnly))
	}
	issuance, err := lookUp[pb.Issuance](ctx, db, issuancePrefix+serialKey(issuerID, cert.SerialNumber.Bytes()))
	if err == nil && issuance == nil {
		err = db.View(ctx, func(v *View) error {
			if issuance = v.Issuance(issuerID, cert.SerialNumber.Bytes()); issuance == nil {
				return v.checkNotForgotten(cert, issuer, true)
			}
			return nil
		})
	}
	if err != nil {
		return Peer{}, err
	}
	if revocation := issuance.GetRevocation(); revocation != nil {
		return Peer{}, errkind.Unauthenticated.Errorf("the certificate of %q was revoked on %s; ask an admin to let it enrol again",
			cert.Subject.CommonName, revocation.GetTime().AsTime().Format(time.DateOnly))
	}
	return Peer{cert, issuance}, nil
}

func errForeign(cert *x509.Certificate) error {
	return errkind.Unauthenticated.Errorf("the certificate of %q was not issued by a current CA of this authority; enrol again", cert.Subject.CommonName)
}
