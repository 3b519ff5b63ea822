package owncert

import (
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/ownnames"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/link/servercert"
	"github.com/fleetpki/fleetpki/internal/state"
)

// listenerTTL is how long the authority's own server certificates last. Whoever has such a
// key is the authority to any client that has yet to hear of its revocation, so it is short.
// A revoked one leaves the CRL soon after its end, which keeps their number there small.
const listenerTTL = 7 * 24 * time.Hour

// Listener keeps the server certificates of an authority. It is safe for concurrent use.
type Listener struct {
	*servercert.Certificates
	// Names are those that clients may dial.
	Names []string

	dir datadir.Dir
	// name tells this authority from the others on its database, and is empty on an embedded store.
	name   string
	db     *state.DB
	clock  *commit.Clock
	commit *commit.Committer
	signer *signer.Signer

	failure          atomic.Pointer[error]
	revokedListeners revokedListeners
}

// Open reads the certificates that dir holds. Keep obtains those that are missing.
func Open(dir datadir.Dir, name string, hosts []string, m *commit.Committer, s *signer.Signer) *Listener {
	return &Listener{Certificates: servercert.Open(dir.Listener(), func() servercert.Trust { return m.DB.Trust().ForListener() }), Names: hosts, dir: dir, name: name, db: m.DB, clock: m.Clock, commit: m, signer: s}
}

// Keep renews the authority's server certificates, and revokes those that it no longer shows.
//
// Authorities on one database hold certificates that look alike. So each notes the serials
// of its own, outside tls/, since removing that folder is how an admin asks for new ones.
func (l *Listener) Keep(ctx context.Context) error {
	text, err := textfile.ReadRegular(l.dir.ListenerSerials())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	own := append(strings.Fields(string(text)), l.shownSerials()...)
	note := func(serials []string) error {
		return keepFile(l.dir.ListenerSerials(), []byte(strings.Join(slices.Compact(slices.Sorted(slices.Values(serials))), "\n")+"\n"))
	}
	trust := l.db.Trust()
	subject := ownnames.Subject(trust.Chain, trust.Issuers[0], l.Names)
	refreshErr := l.Refresh(ctx, servercert.Source{
		Outdated: func(cert *x509.Certificate) bool {
			return !slices.Equal(ca.SubjectOf(cert).AltNames.Plain(), subject.AltNames.Plain()) || l.due(cert) || l.noLongerHolds(ctx, cert)
		},
		Certify: func(ctx context.Context, key crypto.Signer) (*x509.Certificate, error) {
			subject.PublicKey = key.Public()
			return l.certify(ctx, subject)
		},
	}, time.Time{}) // Only due goes by the time.
	l.failure.Store(&refreshErr)
	shown := l.shownSerials()
	if err := l.revokeReplaced(ctx, own, shown); err != nil {
		return errors.Join(refreshErr, err, note(append(own, shown...)))
	}
	return errors.Join(refreshErr, note(shown))
}

func (l *Listener) certify(ctx context.Context, subject ca.Subject) (*x509.Certificate, error) {
	u, err := l.signer.Sign(subject, ca.Server, &pb.Grant{Role: pb.Role_ROLE_AUTHORITY, AltNames: subject.AltNames.Plain()}, listenerTTL)
	if err != nil {
		return nil, err
	}
	u.Issuance.Authority = l.name
	_, err = l.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		u.Record(tx, pb.Action_ACTION_SIGNED, fmt.Sprintf("a server certificate (%s)", ca.KeyTypeOf(subject.PublicKey)))
		return nil
	})
	return u.Cert, err
}

var listenerCheck = finding.Check{
	Code: "authority-renewal", Level: finding.Fault,
	Fix: "see that tls/ in its --dir can be written and that it can sign; it tries again each minute",
}

var oldCACheck = finding.Check{Code: "authority-old-ca", Level: finding.Fault, Fix: listenerCheck.Fix}

// Findings tells of a renewal that failed, since only days remain until no client can connect.
func (l *Listener) Findings() []*pb.HealthFinding {
	if err := l.failure.Load(); err != nil && *err != nil {
		if signer := l.db.Trust().Issuers[0]; !AllUnder(l.ServesUnder(), signer) {
			return []*pb.HealthFinding{oldCACheck.Foundf(commit.OwnSubject, "it still serves under the old CA, since it has no server certificate from %q: %v", signer.Subject.CommonName, *err)}
		}
		return []*pb.HealthFinding{listenerCheck.Foundf(commit.OwnSubject, "it cannot renew its server certificate, which ends within days: %v", *err)}
	}
	return nil
}

// ServesUnder returns the id of each server certificate's issuer, or "" for one that has left the bundle.
func (l *Listener) ServesUnder() (ids []string) {
	for _, cert := range l.Held() {
		id := ""
		if issuer := l.db.Trust().Chain.IssuerOf(cert); issuer != nil {
			id = ca.IssuerID(issuer)
		}
		ids = append(ids, id)
	}
	return ids
}

// AllUnder reports whether issuer is the only one among the ids from ServesUnder.
func AllUnder(ids []string, issuer *x509.Certificate) bool {
	return !slices.ContainsFunc(ids, func(id string) bool { return id != ca.IssuerID(issuer) })
}

func (l *Listener) shownSerials() (serials []string) {
	for _, cert := range l.Held() {
		serials = append(serials, state.FormatSerial(cert.SerialNumber.Bytes()))
	}
	return serials
}

// due goes by the time that a certificate has left, since its start may have been put back after a leap of the clock.
func (l *Listener) due(cert *x509.Certificate) bool {
	now := l.clock.Now()
	left := cert.NotAfter.Sub(now)
	return now.Before(cert.NotBefore) || left > listenerTTL+ca.Backdate || left < listenerTTL/2 && l.db.Trust().Issuers[0].NotAfter.After(cert.NotAfter)
}

func lastsTooLong(notBefore, notAfter time.Time) bool {
	return notAfter.Sub(notBefore) > ca.Backdate+state.MaxQuiet+listenerTTL
}

// noLongerHolds is also true of a certificate that is on record as another authority's, or as nobody's.
// It is false if the store cannot be read, since no new certificate could be recorded either.
func (l *Listener) noLongerHolds(ctx context.Context, cert *x509.Certificate) bool {
	holds, err := state.Read(ctx, l.db, func(v *state.View) bool {
		issuance := l.db.Trust().IssuanceOf(v, cert)
		return state.IsLive(issuance, l.clock.Now()) && issuance.GetAuthority() == l.name
	})
	return err == nil && !holds
}

// Lost reports whether another authority has revoked a certificate that this one shows.
// That happens if one's directory began as a copy of the other's.
func (l *Listener) Lost(ctx context.Context) bool {
	return l.db.Shared() != nil && slices.ContainsFunc(l.Held(), func(cert *x509.Certificate) bool { return l.noLongerHolds(ctx, cert) })
}

func (l *Listener) revokeReplaced(ctx context.Context, own, shown []string) error {
	replaced, err := state.Read(ctx, l.db, func(v *state.View) []*pb.Issuance { return l.replaced(v, own, shown) })
	if err != nil || len(replaced) == 0 {
		return err
	}
	if err := l.signer.ChangeAndRefresh(ctx, commit.Itself, func(tx *state.Tx) error {
		for _, issuance := range l.replaced(&tx.View, own, shown) {
			tx.Revoke(issuance, state.ReasonSuperseded)
		}
		return nil
	}); err != nil {
		return err
	}
	// The admin of this directory then knows without asking.
	return keepFile(l.dir.ListenerCRLs(), l.db.Trust().CRLs.PEM())
}

// replaced returns the live server certificates that no authority should be showing.
func (l *Listener) replaced(v *state.View, own, shown []string) []*pb.Issuance {
	all, now := v.IssuedTo(pb.Role_ROLE_AUTHORITY, ""), l.clock.Now()
	signed := func(i *pb.Issuance) time.Time { return ca.SignedAt(i.GetNotBefore().AsTime()) }
	long := func(i *pb.Issuance) bool { return lastsTooLong(i.GetNotBefore().AsTime(), i.GetNotAfter().AsTime()) }
	// A store may hold year-long certificates that nobody noted. Every authority has had
	// time to give up its own once the first short one is due for renewal.
	longOnesAreOver := slices.ContainsFunc(all, func(i *pb.Issuance) bool { return !long(i) && i.GetNotAfter().AsTime().Sub(now) < listenerTTL/2 })
	restored := v.Epoch().GetBegan().AsTime().Truncate(time.Second)
	return slices.DeleteFunc(all, func(i *pb.Issuance) bool {
		serial := state.FormatSerial(i.GetSerial())
		if !state.IsLive(i, now) || slices.Contains(shown, serial) || !l.db.Trust().IssuesLeaves(i.GetIssuerId()) {
			return true
		}
		over := l.db.Shared() == nil || slices.Contains(own, serial) || signed(i).Before(restored) || long(i) && longOnesAreOver
		return !over
	})
}

// revokedListeners saves each admin's command a search, which only a new CRL can outdate.
type revokedListeners struct {
	mu         sync.Mutex
	generation uint64
	issuances  []*pb.Issuance
}

// Revoked returns the serials of the authorities' server certificates that are
// on a CRL and have yet to end, and those CRLs in DER.
func (l *Listener) Revoked(ctx context.Context, c commit.Caller) (serials, crls [][]byte, err error) {
	if err := c.RequireReader(); err != nil {
		return nil, nil, err
	}
	trust, err := l.db.CurrentTrust(ctx)
	if err != nil {
		return nil, nil, err
	}
	known := &l.revokedListeners
	known.mu.Lock()
	defer known.mu.Unlock()
	if known.generation != trust.Generation {
		all, err := state.Read(ctx, l.db, func(v *state.View) []*pb.Issuance { return v.IssuedTo(pb.Role_ROLE_AUTHORITY, "") })
		if err != nil {
			return nil, nil, err
		}
		known.generation, known.issuances = trust.Generation, slices.DeleteFunc(all, func(i *pb.Issuance) bool { return i.GetRevocation() == nil })
	}
	for _, issuance := range known.issuances {
		if l.clock.Now().Before(issuance.GetNotAfter().AsTime()) && trust.IssuesLeaves(issuance.GetIssuerId()) {
			serials = append(serials, issuance.GetSerial())
		}
	}
	return serials, trust.OwnCRLs(), nil
}

// KeepBundle keeps the copies of the CA certificates in the data directory current.
func (l *Listener) KeepBundle() error {
	trust := l.db.Trust()
	if len(trust.Succession) > 0 {
		if err := keepFile(l.dir.Succession(), ca.EncodeCertificates(trust.Succession...)); err != nil {
			return err
		}
	}
	return keepFile(l.dir.Bundle(), trust.Bundle.PEM)
}

func keepFile(path string, data []byte) error {
	return durable.File{Path: path, Data: data, Mode: 0o644}.Keep()
}
