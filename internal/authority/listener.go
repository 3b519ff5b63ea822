package authority

import (
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/ownnames"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/link/servercert"
	"github.com/fleetpki/fleetpki/internal/state"
)

// listenerTTL is how long the authority's own server certificates last. Whoever has such a
// key is the authority to any client that has yet to hear of its revocation, so it is short.
// A revoked one leaves the CRL soon after its end, which keeps their number there small.
const listenerTTL = 7 * 24 * time.Hour

// keepListener renews the authority's server certificates, and revokes those that it no longer shows.
//
// Authorities on one database hold certificates that look alike. So each notes the serials
// of its own, outside tls/, since removing that folder is how an admin asks for new ones.
func (a *Authority) keepListener(ctx context.Context) error {
	text, err := textfile.ReadRegular(a.dir.ListenerSerials())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	own := append(strings.Fields(string(text)), a.shownSerials()...)
	note := func(serials []string) error {
		return keepFile(a.dir.ListenerSerials(), []byte(strings.Join(slices.Compact(slices.Sorted(slices.Values(serials))), "\n")+"\n"))
	}
	trust := a.Trust()
	subject := ownnames.Subject(trust.Chain, trust.Issuers[0], a.names)
	refreshErr := a.listener.Refresh(ctx, servercert.Source{
		Outdated: func(cert *x509.Certificate) bool {
			return !slices.Equal(ca.SubjectOf(cert).AltNames.Plain(), subject.AltNames.Plain()) || a.listenerDue(cert) || a.noLongerHolds(ctx, cert)
		},
		Certify: func(ctx context.Context, key crypto.Signer) (*x509.Certificate, error) {
			subject.PublicKey = key.Public()
			return a.certifyListener(ctx, commit.Itself, subject, listenerTTL)
		},
	}, time.Time{}) // Only listenerDue goes by the time.
	a.listenerFailure.Store(&refreshErr)
	shown := a.shownSerials()
	if err := a.revokeReplacedListeners(ctx, own, shown); err != nil {
		return errors.Join(refreshErr, err, note(append(own, shown...)))
	}
	return errors.Join(refreshErr, note(shown))
}

var listenerCheck = finding.Check{
	Code: "authority-renewal", Level: finding.Fault,
	Fix: "see that tls/ in its --dir can be written and that it can sign; it tries again each minute",
}

var oldCACheck = finding.Check{Code: "authority-old-ca", Level: finding.Fault, Fix: listenerCheck.Fix}

// listenerFindings tells of a renewal that failed, since only days remain until no client can connect.
func (a *Authority) listenerFindings() []*pb.HealthFinding {
	if err := a.listenerFailure.Load(); err != nil && *err != nil {
		if signer := a.Trust().Issuers[0]; !only(a.servesUnder(), signer) {
			return []*pb.HealthFinding{oldCACheck.Foundf(commit.OwnSubject, "it still serves under the old CA, since it has no server certificate from %q: %v", signer.Subject.CommonName, *err)}
		}
		return []*pb.HealthFinding{listenerCheck.Foundf(commit.OwnSubject, "it cannot renew its server certificate, which ends within days: %v", *err)}
	}
	return nil
}

// servesUnder returns the id of each server certificate's issuer, or "" for one that has left the bundle.
func (a *Authority) servesUnder() (ids []string) {
	for _, cert := range a.listener.Held() {
		id := ""
		if issuer := a.Trust().Chain.IssuerOf(cert); issuer != nil {
			id = ca.IssuerID(issuer)
		}
		ids = append(ids, id)
	}
	return ids
}

func only(ids []string, issuer *x509.Certificate) bool {
	return !slices.ContainsFunc(ids, func(id string) bool { return id != ca.IssuerID(issuer) })
}

func (a *Authority) shownSerials() (serials []string) {
	for _, cert := range a.listener.Held() {
		serials = append(serials, state.FormatSerial(cert.SerialNumber.Bytes()))
	}
	return serials
}

// listenerDue goes by the time that a certificate has left, since its start may have been put back after a leap of the clock.
func (a *Authority) listenerDue(cert *x509.Certificate) bool {
	now := a.now()
	left := cert.NotAfter.Sub(now)
	return now.Before(cert.NotBefore) || left > listenerTTL+ca.Backdate || left < listenerTTL/2 && a.Trust().Issuers[0].NotAfter.After(cert.NotAfter)
}

func lastsTooLong(notBefore, notAfter time.Time) bool {
	return notAfter.Sub(notBefore) > ca.Backdate+state.MaxQuiet+listenerTTL
}

// noLongerHolds is also true of a certificate that is on record as another authority's, or as nobody's.
// It is false if the store cannot be read, since no new certificate could be recorded either.
func (a *Authority) noLongerHolds(ctx context.Context, cert *x509.Certificate) bool {
	holds, err := state.Read(ctx, a.db, func(v *state.View) bool {
		issuance := a.issuanceOf(v, cert)
		return state.IsLive(issuance, a.now()) && issuance.GetAuthority() == a.name
	})
	return err == nil && !holds
}

// lostListener reports whether another authority has revoked a certificate that this one shows.
// That happens if one's directory began as a copy of the other's.
func (a *Authority) lostListener(ctx context.Context) bool {
	return a.db.Shared() != nil && slices.ContainsFunc(a.listener.Held(), func(cert *x509.Certificate) bool { return a.noLongerHolds(ctx, cert) })
}

func (a *Authority) revokeReplacedListeners(ctx context.Context, own, shown []string) error {
	replaced, err := state.Read(ctx, a.db, func(v *state.View) []*pb.Issuance { return a.replacedListeners(v, own, shown) })
	if err != nil || len(replaced) == 0 {
		return err
	}
	if _, err := a.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		for _, issuance := range a.replacedListeners(&tx.View, own, shown) {
			tx.Revoke(issuance, state.ReasonSuperseded)
		}
		return nil
	}); err != nil {
		return err
	}
	if err := a.signer.RefreshCRLs(ctx); err != nil {
		return err
	}
	// The admin of this directory then knows without asking.
	return keepFile(a.dir.ListenerCRLs(), a.Trust().CRLs.PEM)
}

// replacedListeners returns the live server certificates that no authority should be showing.
func (a *Authority) replacedListeners(v *state.View, own, shown []string) []*pb.Issuance {
	all, now := v.IssuedTo(pb.Role_ROLE_AUTHORITY, ""), a.now()
	signed := func(i *pb.Issuance) time.Time { return i.GetNotBefore().AsTime().Add(ca.Backdate) }
	long := func(i *pb.Issuance) bool { return lastsTooLong(i.GetNotBefore().AsTime(), i.GetNotAfter().AsTime()) }
	// A store may hold year-long certificates that nobody noted. Every authority has had
	// time to give up its own once the first short one is due for renewal.
	longOnesAreOver := slices.ContainsFunc(all, func(i *pb.Issuance) bool { return !long(i) && i.GetNotAfter().AsTime().Sub(now) < listenerTTL/2 })
	restored := v.Epoch().GetBegan().AsTime().Truncate(time.Second)
	return slices.DeleteFunc(all, func(i *pb.Issuance) bool {
		serial := state.FormatSerial(i.GetSerial())
		if !state.IsLive(i, now) || slices.Contains(shown, serial) || !signer.IssuesLeaves(a.Trust(), i.GetIssuerId()) {
			return true
		}
		over := a.db.Shared() == nil || slices.Contains(own, serial) || signed(i).Before(restored) || long(i) && longOnesAreOver
		return !over
	})
}

// revokedListeners saves each admin's command a search, which only a new CRL can outdate.
type revokedListeners struct {
	mu         sync.Mutex
	generation uint64
	issuances  []*pb.Issuance
}

// RevokedListeners returns the serials of the authorities' server certificates that are
// on a CRL and have yet to end, and those CRLs in DER.
func (a *Authority) RevokedListeners(ctx context.Context, c Caller) (serials, crls [][]byte, err error) {
	if err := c.Require(pb.Role_ROLE_ADMIN); err != nil {
		return nil, nil, err
	}
	trust, err := a.CurrentTrust(ctx)
	if err != nil {
		return nil, nil, err
	}
	known := &a.revokedListeners
	known.mu.Lock()
	defer known.mu.Unlock()
	if known.generation != trust.Generation {
		all, err := state.Read(ctx, a.db, func(v *state.View) []*pb.Issuance { return v.IssuedTo(pb.Role_ROLE_AUTHORITY, "") })
		if err != nil {
			return nil, nil, err
		}
		known.generation, known.issuances = trust.Generation, slices.DeleteFunc(all, func(i *pb.Issuance) bool { return i.GetRevocation() == nil })
	}
	for _, issuance := range known.issuances {
		if a.now().Before(issuance.GetNotAfter().AsTime()) && signer.IssuesLeaves(trust, issuance.GetIssuerId()) {
			serials = append(serials, issuance.GetSerial())
		}
	}
	for _, issuer := range trust.Issuers {
		crls = append(crls, trust.Lists[ca.IssuerID(issuer)].Raw)
	}
	return serials, crls, nil
}
