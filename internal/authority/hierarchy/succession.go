package hierarchy

import (
	"context"
	"crypto/x509"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/state"
)

// The succession leads from each CA that has signed to the one that signs now, since a client pins
// the CA of its own certificate. One that was only published gets no link, and so never fits a pin.

// linkOf returns the place of a CA's last link in a succession, or -1.
func linkOf(line []*x509.Certificate, issuer *x509.Certificate) int {
	for i, link := range slices.Backward(line) {
		if ca.IssuerID(link) == ca.IssuerID(issuer) {
			return i
		}
	}
	return -1
}

// successionToNew returns the succession that ends in the new CA. It drops
// any way back to the old one, so that going to and fro does not lengthen it.
func (h *Hierarchy) successionToNew(trust *state.Trust) ([]*x509.Certificate, error) {
	r, line := rotationOf(trust), trust.Succession
	if i := linkOf(line, r.new); i >= 0 {
		return line[:i+1], nil
	}
	if len(line) == 0 {
		line = []*x509.Certificate{r.old}
	}
	return h.withLink(line, r.old, r.new)
}

// successionBack returns the succession that leads to the new CA, and from there to the old one again.
func (h *Hierarchy) successionBack(trust *state.Trust) ([]*x509.Certificate, error) {
	r := rotationOf(trust)
	if i := linkOf(trust.Succession, r.new); i >= 0 && i < linkOf(trust.Succession, r.old) {
		return trust.Succession, nil
	}
	line, err := h.successionToNew(trust)
	if err != nil {
		return nil, err
	}
	return h.withLink(line, r.new, r.old)
}

func (h *Hierarchy) withLink(line []*x509.Certificate, from, to *x509.Certificate) ([]*x509.Certificate, error) {
	issuer, err := h.keys.Issuer(from)
	if err != nil {
		return nil, err
	}
	link, err := peerid.Link(issuer, to, h.clock.Earliest())
	return append(slices.Clip(line), link), err
}

// newHasSigned reports whether the new CA has ever been activated, for all or for some. It
// then lacks a link only if its key was lost, and the authority has served under it.
func (h *Hierarchy) newHasSigned(ctx context.Context, trust *state.Trust) (bool, error) {
	issuer := rotationOf(trust).new
	return state.Read(ctx, h.db, func(v *state.View) bool {
		return linkOf(trust.Succession, issuer) >= 0 || len(slices.Collect(v.HoldersUnder(pb.Role_ROLE_AUTHORITY, ca.IssuerID(issuer)))) > 0
	})
}

// KeepSuccession adds the link of a rotation that was activated before links were kept.
func (h *Hierarchy) KeepSuccession(ctx context.Context) error {
	unlinked := func() bool {
		r := rotationOf(h.db.Trust())
		return r.stage == pb.Stage_STAGE_ACTIVATED && len(h.db.Trust().Succession) == 0 && h.clock.Now().Before(r.old.NotAfter)
	}
	if !unlinked() {
		return nil
	}
	h.signer.TrustLock.Lock()
	defer h.signer.TrustLock.Unlock()
	if !unlinked() {
		return nil
	}
	trust := h.db.Trust()
	line, err := h.successionToNew(trust)
	if err != nil {
		return err
	}
	_, err = h.installChain(ctx, commit.Itself, chainChange{
		chain: trust.Chain, issuers: trust.Issuers, succession: line, action: pb.Action_ACTION_CA_ROTATED, detail: "the old CA vouched for the new one",
	})
	return err
}
