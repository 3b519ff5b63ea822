package replica

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/durable"
	"github.com/fleetpki/fleetpki/internal/state"
)

// holdoverName is a file of its own, so that it outlives a damaged replica.
const holdoverName = "holdover"

// holdover is what outlasts a restore, ready for use. It never changes once made.
type holdover struct {
	*pb.Holdover
	bar   *state.Bar
	lists map[string]*x509.RevocationList
}

func newHoldover(stored *pb.Holdover) (*holdover, error) {
	h := &holdover{stored, state.NewBar(stored.GetLosses()), map[string]*x509.RevocationList{}}
	for _, crl := range stored.GetCrls() {
		list, _, err := ca.OutlineCRL(crl.GetDer())
		if err != nil {
			return nil, err
		}
		h.lists[crl.GetIssuerId()] = list
	}
	return h, nil
}

func (r *Replica) holdoverPath() string { return filepath.Join(r.opts.Dir, holdoverName) }

func (r *Replica) loadHoldover() error {
	stored := &pb.Holdover{}
	data, err := os.ReadFile(r.holdoverPath())
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		err = proto.Unmarshal(data, stored)
	}
	var h *holdover
	if err == nil {
		h, err = newHoldover(stored)
	}
	if err != nil {
		return fmt.Errorf("%s, with the revocations that a restore lost, cannot be read: %w; put it back, or remove it to stop enforcing them", r.holdoverPath(), err)
	}
	r.holdover.Store(h)
	return nil
}

func (r *Replica) saveHoldover(stored *pb.Holdover) error {
	h, err := newHoldover(stored)
	if err != nil {
		return err
	}
	data, err := proto.Marshal(stored)
	if err == nil {
		err = durable.WriteFile(r.holdoverPath(), data, 0o600)
	}
	if err == nil {
		r.holdover.Store(h)
	}
	return err
}

// release lets go of what has been settled, and reports whether there was any.
// After a failure all is enforced as before.
func (r *Replica) release(ctx context.Context) bool {
	h, trust := r.holdover.Load(), r.db.Trust()
	if len(h.GetLosses())+len(h.GetCrls()) == 0 {
		return false
	}
	kept, barring := &pb.Holdover{LeftEpochIds: h.GetLeftEpochIds()}, map[string]bool{}
	err := r.db.View(ctx, func(v *state.View) error {
		for _, loss := range h.GetLosses() {
			if !v.Settled(loss, r.opts.Now()) {
				kept.Losses = append(kept.Losses, loss)
				id := loss.GetIssuance().GetIssuerId()
				barring[id] = barring[id] || state.IsRevocation(loss)
			}
		}
		issuers := v.Chain().GetIssuerIds()
		for _, crl := range h.GetCrls() {
			// A revocation that was made again reaches the replica before its CRL does.
			id := crl.GetIssuerId()
			if next := trust.Lists[id]; next != nil && (barring[id] || !supersedes(next, h.lists[id]) || slices.Contains(issuers, id) && next.Revision < v.LastRevocation(id)) {
				kept.Crls = append(kept.Crls, crl)
			}
		}
		return nil
	})
	if err == nil && len(kept.GetLosses()) == len(h.GetLosses()) && len(kept.GetCrls()) == len(h.GetCrls()) {
		return false
	}
	if err == nil {
		err = r.saveHoldover(kept)
	}
	if err != nil && ctx.Err() == nil {
		r.opts.Logger.Error("cannot note what was settled after the restore, so it stays enforced", "cause", err)
	}
	return err == nil
}

func supersedes(next *state.List, old *x509.RevocationList) bool {
	return bytes.Equal(next.Raw, old.Raw) || old.Number == nil || next.Number != nil && next.Number.Cmp(old.Number) > 0
}

// servedTrust is the replica's, with the CRLs that are held over.
func (r *Replica) servedTrust() *state.Trust {
	h, trust := r.holdover.Load(), r.db.Trust()
	if len(h.GetLeftEpochIds()) == 0 {
		return trust
	}
	previous := r.Trust()
	if previous != nil && r.servedFrom == (trustSource{trust, h}) {
		return previous
	}
	r.servedFrom = trustSource{trust, h}
	return trust.Keeping(h.lists, previous, r.opts.Now())
}

type trustSource struct {
	trust    *state.Trust
	holdover *holdover
}

// Identify returns the peer of a connection, unless its certificate no longer holds.
func (r *Replica) Identify(ctx context.Context, conn *tls.ConnectionState) (peer state.Peer, err error) {
	if err = r.use(func(db *state.DB) (err error) {
		bar := r.holdover.Load().bar
		if peer, err = db.Identify(ctx, conn); err != nil {
			return err
		}
		return bar.Check(peer, db.Trust().Chain)
	}); err != nil {
		return state.Peer{}, err
	}
	return peer, nil
}
