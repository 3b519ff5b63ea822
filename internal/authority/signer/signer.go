package signer

import (
	"crypto/rand"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/crlpoint"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Signer signs for the CAs of a running authority. It is safe for concurrent use.
type Signer struct {
	// TrustLock is held from the signing of a CRL, or of a change to the chain, until that
	// is stored. It keeps out the other authorities of a database too.
	TrustLock sync.Locker

	keys     *Keyring
	commit   *commit.Committer
	db       *state.DB
	clock    *commit.Clock
	settings func() Settings
	news     *flow.Signal

	refreshing  atomic.Int32
	health      keyHealth
	signingOCSP sync.Mutex
	responses   *lru.Cache[ocspQuestion, ocspResponse]
}

// Settings are for other services that trust the CA. Each may be zero.
type Settings struct {
	// OCSPURL and CRLURL go into the certificates of hosts.
	OCSPURL, CRLURL string
	// CRLTTL takes the place of the lifetimes that [ca.Issuer.SignCRL] gives.
	CRLTTL time.Duration
}

// New returns a signer, which asks for its settings each time.
// It broadcasts on news when a key begins to fail, or works again.
func New(keys *Keyring, committer *commit.Committer, settings func() Settings, news *flow.Signal) *Signer {
	s := &Signer{TrustLock: committer.DB.TrustLock(), keys: keys, commit: committer, db: committer.DB, clock: committer.Clock, settings: settings, news: news}
	s.responses, _ = lru.New[ocspQuestion, ocspResponse](maxOCSPResponses) // It fails only for a size below one.
	keys.onFailure = s.keyFailed
	return s
}

// Unrecorded is a certificate that is signed but not yet on record. Signing happens outside
// the store's write lock, and the certificate leaves the process only once it is committed.
type Unrecorded struct {
	Cert     *x509.Certificate
	Issuance *pb.Issuance
}

// SignHost signs the certificate of a host, for the admission gate alone. It ends after ttl, or at until if that is set and comes first.
func (s *Signer) SignHost(subject ca.Subject, ttl time.Duration, until time.Time) (Unrecorded, error) {
	return s.sign(subject, ca.Node, &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: subject.Name}, ttl, until)
}

// Sign signs a certificate of fleetpki's own: that of an authority, a frontend or an admin.
func (s *Signer) Sign(subject ca.Subject, usage ca.Usage, grant *pb.Grant, ttl time.Duration) (Unrecorded, error) {
	if usage == ca.Node || grant.GetRole() == pb.Role_ROLE_AGENT {
		return Unrecorded{}, fmt.Errorf("%q is a host, and gets a certificate only by admission", subject.Name)
	}
	return s.sign(subject, usage, grant, ttl, time.Time{})
}

func (s *Signer) sign(subject ca.Subject, usage ca.Usage, grant *pb.Grant, ttl time.Duration, until time.Time) (Unrecorded, error) {
	trust := s.db.Trust()
	signer := trust.Issuers[0]
	if grant.GetRole() == pb.Role_ROLE_AGENT {
		signer = trust.SignerFor(subject.Name)
	}
	issuer, err := s.keys.Issuer(signer)
	if err != nil {
		return Unrecorded{}, err
	}
	if grant.GetRole() == pb.Role_ROLE_AGENT {
		settings := s.settings()
		subject.OCSPURL, subject.CRLURL = settings.OCSPURL, crlpoint.Of(settings.CRLURL, issuer.Certificate())
	}
	from, length := s.clock.Span(ttl)
	if !until.IsZero() {
		length = min(length, until.Sub(from))
	}
	cert, err := issuer.Within(trust.Chain).Issue(subject, usage, from, length)
	if errors.Is(err, ca.ErrNotAllowed) {
		return Unrecorded{}, errkind.Invalid.Wrap(err)
	}
	if err != nil {
		return Unrecorded{}, err
	}
	issuance := state.NewIssuance(cert, issuer.Certificate(), grant)
	issuance.Listener = usage == ca.Server
	return Unrecorded{cert, issuance}, nil
}

// Record puts the certificate on record, and logs why it was issued.
func (u Unrecorded) Record(tx *state.Tx, action pb.Action, detail string) {
	tx.PutIssuance(u.Issuance)
	grant := u.Issuance.GetGrant()
	tx.Log(&pb.Event{
		Action: action, Kind: state.KindOfRole[grant.GetRole()], Name: grant.GetName(),
		Fingerprint: ca.Fingerprint(u.Cert.Raw), Serial: state.FormatSerial(u.Issuance.GetSerial()), Detail: detail,
	})
}

// NewCAName returns the common name for a new CA. It is unique, so that an error message tells two CAs apart.
func NewCAName(role string) string {
	return "fleetpki " + role + " " + strings.ToLower(rand.Text()[:8])
}

// StillHolds reports whether a certificate is on record, and neither revoked nor expired.
func (s *Signer) StillHolds(v *state.View, der []byte) bool {
	cert, err := x509.ParseCertificate(der)
	return err == nil && state.IsLive(s.db.Trust().IssuanceOf(v, cert), s.clock.Now())
}
