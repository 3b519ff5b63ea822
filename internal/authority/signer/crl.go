package signer

import (
	"context"
	"crypto/x509"
	"errors"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
)

// crlAttempts is ample: any list that another authority began after our call serves as well as ours.
const crlAttempts = 10

// RefreshCRLs returns once the served CRLs hold every revocation committed
// before the call. Callers that arrive during one signing share the next.
func (s *Signer) RefreshCRLs(ctx context.Context) error {
	// A revocation that is committed gets its CRL even if its caller has left.
	ctx = context.WithoutCancel(ctx)
	for attempt := 1; ; attempt++ {
		if err := s.tryCRLs(ctx); !errors.Is(err, state.ErrOvertaken) || attempt == crlAttempts {
			return err
		}
	}
}

// ChangeAndRefresh commits a change that may revoke, and returns once the CRLs hold it.
func (s *Signer) ChangeAndRefresh(ctx context.Context, c commit.Caller, fn func(*state.Tx) error) error {
	if _, err := s.commit.Change(ctx, c, fn); err != nil {
		return err
	}
	return s.RefreshCRLs(ctx)
}

func (s *Signer) tryCRLs(ctx context.Context) error {
	trust, err := s.db.CurrentTrust(ctx)
	if err != nil {
		return err
	}
	for _, issuer := range trust.Issuers {
		id := ca.IssuerID(issuer)
		needed, err := state.Read(ctx, s.db, func(v *state.View) uint64 { return v.LastRevocation(id) })
		if err != nil {
			return err
		}
		if err := s.refreshCRL(ctx, issuer, needed); err != nil {
			return err
		}
	}
	return nil
}

func (s *Signer) crlReaches(issuerID string, revision uint64) bool {
	trust := s.db.Trust()
	list := trust.Lists[issuerID]
	return !IssuesLeaves(trust, issuerID) || list.Revision >= revision && !s.crlDue(list.RevocationList)
}

// crlDue gives a list the benefit of any doubt about the time. Otherwise two authorities
// that differ in that doubt could each find the other's list due, without end.
func (s *Signer) crlDue(list *x509.RevocationList) bool {
	at := s.clock.Earliest()
	if list.ThisUpdate.After(at) && !list.ThisUpdate.After(s.clock.Now()) {
		at = list.ThisUpdate
	}
	return ca.CRLDue(list, at)
}

func (s *Signer) refreshCRL(ctx context.Context, cert *x509.Certificate, needed uint64) error {
	id := ca.IssuerID(cert)
	if s.crlReaches(id, needed) {
		return nil
	}
	s.TrustLock.Lock()
	defer s.TrustLock.Unlock()
	if s.crlReaches(id, needed) {
		return nil
	}
	crl, err := s.SignCRL(ctx, s.db.Trust().Chain.Find(id))
	if err != nil {
		return err
	}
	_, err = s.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		tx.PutCRLs(crl)
		return nil
	})
	return err
}

// SignCRL signs the next list of an issuer. The caller holds TrustLock until that is stored.
func (s *Signer) SignCRL(ctx context.Context, cert *x509.Certificate) (*pb.CRL, error) {
	issuer, err := s.keys.Issuer(cert)
	if err != nil {
		return nil, err
	}
	crl := &pb.CRL{IssuerId: ca.IssuerID(cert)}
	var previous *x509.RevocationList
	var revoked []ca.Revoked
	if list := s.db.Trust().Lists[crl.GetIssuerId()]; list != nil {
		previous, revoked = list.RevocationList, make([]ca.Revoked, 0, list.Revoked+rpc.MaxTargets)
	}
	var epoch *pb.Epoch
	if err := s.db.View(ctx, func(v *state.View) error {
		crl.Revision, revoked, epoch = v.Head().Revision, slices.AppendSeq(revoked, v.Revocations(crl.GetIssuerId())), v.Epoch()
		return nil
	}); err != nil {
		return nil, err
	}
	crl.Der, err = issuer.SignCRL(revoked, state.AboveFloor(previous, epoch), s.clock.Earliest())
	return crl, err
}

// IssuesLeaves reports whether id is that of a CA whose key signs certificates and CRLs here.
func IssuesLeaves(trust *state.Trust, id string) bool {
	return slices.ContainsFunc(trust.Issuers, func(cert *x509.Certificate) bool { return ca.IssuerID(cert) == id })
}
