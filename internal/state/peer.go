package state

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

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
