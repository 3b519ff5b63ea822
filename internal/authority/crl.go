package authority

import (
	"context"
	"crypto/x509"
	"errors"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
)

// crlAttempts is ample: any list that another authority began after our call serves as well as ours.
const crlAttempts = 10

// refreshCRLs returns once the served CRLs hold every revocation committed
// before the call. Callers that arrive during one signing share the next.
func (a *Authority) refreshCRLs(ctx context.Context) error {
	// A revocation that is committed gets its CRL even if its caller has left.
	ctx = context.WithoutCancel(ctx)
	for attempt := 1; ; attempt++ {
		if err := a.tryCRLs(ctx); !errors.Is(err, state.ErrOvertaken) || attempt == crlAttempts {
			return err
		}
	}
}

func (a *Authority) tryCRLs(ctx context.Context) error {
	trust, err := a.CurrentTrust(ctx)
	if err != nil {
		return err
	}
	for _, issuer := range trust.Issuers {
		id := ca.IssuerID(issuer)
		needed, err := state.Read(ctx, a.db, func(v *state.View) uint64 { return v.LastRevocation(id) })
		if err != nil {
			return err
		}
		if err := a.refreshCRL(ctx, issuer, needed); err != nil {
			return err
		}
	}
	return nil
}

func (a *Authority) crlReaches(issuerID string, revision uint64) bool {
	trust := a.Trust()
	list := trust.Lists[issuerID]
	return !issuesLeaves(trust, issuerID) || list.Revision >= revision && !a.crlDue(list.RevocationList)
}

// crlDue gives a list the benefit of any doubt about the time. Otherwise two authorities
// that differ in that doubt could each find the other's list due, without end.
func (a *Authority) crlDue(list *x509.RevocationList) bool {
	at := a.earliest()
	if list.ThisUpdate.After(at) && !list.ThisUpdate.After(a.now()) {
		at = list.ThisUpdate
	}
	return ca.CRLDue(list, at)
}

func (a *Authority) refreshCRL(ctx context.Context, cert *x509.Certificate, needed uint64) error {
	id := ca.IssuerID(cert)
	if a.crlReaches(id, needed) {
		return nil
	}
	a.crlMu.Lock()
	defer a.crlMu.Unlock()
	if a.crlReaches(id, needed) {
		return nil
	}
	crl, err := a.signCRL(ctx, a.Trust().Chain.Find(id))
	if err != nil {
		return err
	}
	_, err = a.change(ctx, itself, func(tx *state.Tx) error {
		tx.PutCRLs(crl)
		return nil
	})
	return err
}

// signCRL signs the next list of an issuer. The caller holds crlMu until that is stored.
func (a *Authority) signCRL(ctx context.Context, cert *x509.Certificate) (*pb.CRL, error) {
	issuer, err := a.keys.issuer(cert)
	if err != nil {
		return nil, err
	}
	crl := &pb.CRL{IssuerId: ca.IssuerID(cert)}
	var previous *x509.RevocationList
	var revoked []ca.Revoked
	if list := a.Trust().Lists[crl.GetIssuerId()]; list != nil {
		previous, revoked = list.RevocationList, make([]ca.Revoked, 0, list.Revoked+rpc.MaxTargets)
	}
	var epoch *pb.Epoch
	if err := a.db.View(ctx, func(v *state.View) error {
		crl.Revision, revoked, epoch = v.Head().Revision, slices.AppendSeq(revoked, v.Revocations(crl.GetIssuerId())), v.Epoch()
		return nil
	}); err != nil {
		return nil, err
	}
	crl.Der, err = issuer.SignCRL(revoked, state.AboveFloor(previous, epoch), a.earliest())
	return crl, err
}
