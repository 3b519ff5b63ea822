package replica

import (
	"bytes"
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/state"
)

var errOldEpoch = errors.New("the authority is in no new epoch")

// changeEpoch replaces the replica with a copy of an authority that was
// restored. For a log that merely went backwards it returns conflict.
func (r *Replica) changeEpoch(ctx context.Context, conflict error) error {
	epoch, err := state.Read(ctx, r.db, (*state.View).Epoch)
	if err != nil {
		return err
	}
	left := slices.Concat(r.holdover.Load().GetLeftEpochIds(), epoch.GetEarlierIds(), []string{"", epoch.GetId()})
	slices.Sort(left)
	left = slices.Compact(left)

	r.changing.Store(true)
	defer r.changing.Store(false)
	partial := r.partialPath()
	if err := os.RemoveAll(partial); err != nil {
		return err
	}
	if err = r.copyTo(ctx, partial, left); err == nil {
		err = r.holdOver(ctx, partial, left)
	}
	if err == nil {
		return r.swap(ctx, partial)
	}
	if errors.Is(err, errOldEpoch) {
		err = conflict
	}
	return errors.Join(err, os.RemoveAll(partial))
}

// holdOver stores what the replica knows and the copy at path lacks.
func (r *Replica) holdOver(ctx context.Context, path string, left []string) (err error) {
	restored, err := r.openFile(ctx, path)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, restored.Close()) }()
	h, losses := r.holdover.Load(), map[string]*pb.Loss{}
	kept := &pb.Holdover{LeftEpochIds: left, Crls: slices.Clone(h.GetCrls()), Undone: cmp.Or(undoneRotation(r.db.Trust(), restored.Trust()), h.GetUndone())}
	if err := restored.View(ctx, func(next *state.View) error {
		return r.db.View(ctx, func(old *state.View) error {
			now := r.surelyReached(r.db.Trust())
			for _, loss := range old.Losses(next, now) {
				losses[state.LossID(loss)] = loss
			}
			for _, loss := range h.GetLosses() {
				// What was settled in the history that ends here is in its records.
				if !old.Waived(loss) {
					losses[state.LossID(loss)] = &pb.Loss{Issuance: loss.GetIssuance(), Certificate: loss.GetCertificate(), MinionId: loss.GetMinionId(), Key: loss.GetKey(), OnRecord: next.Knows(loss)}
				}
			}
			return nil
		})
	}); err != nil {
		return err
	}
	for _, id := range slices.Sorted(maps.Keys(losses)) {
		kept.Losses = append(kept.Losses, losses[id])
	}
	keep := func(id string, der []byte) {
		if !slices.ContainsFunc(kept.GetCrls(), func(crl *pb.CRL) bool { return bytes.Equal(crl.GetDer(), der) }) {
			kept.Crls = append(kept.Crls, &pb.CRL{IssuerId: id, Der: der})
		}
	}
	for id, list := range r.db.Trust().Lists {
		keep(id, list.Raw)
	}
	for _, issuer := range restored.Trust().Issuers {
		// Without a sound one, the revocations under a CA that the restore brought back are only this frontend's word.
		der, _ := os.ReadFile(r.retiredCRLPath(ca.IssuerID(issuer)))
		if crl, err := x509.ParseRevocationList(der); err == nil && restored.Trust().Chain.IssuerOfCRL(crl) == issuer {
			keep(ca.IssuerID(issuer), der)
		}
	}
	return r.saveHoldover(kept)
}

func (r *Replica) retiredCRLPath(issuerID string) string {
	return filepath.Join(r.opts.Dir, "retired-"+issuerID+".crl")
}

// keepRetiredCRLs saves the last CRL of each CA that is leaving the chain, since a restore may bring that CA back.
func (r *Replica) keepRetiredCRLs() {
	served, next := r.Trust(), r.db.Trust()
	if served == nil || served.Chain == next.Chain {
		return
	}
	for id, list := range served.Lists {
		if next.Lists[id] != nil {
			continue
		}
		if err := durable.WriteFile(r.retiredCRLPath(id), list.Raw, 0o600); err != nil {
			r.opts.Logger.Warn("cannot keep the last CRL of a retired CA, which would prove its revocations after a restore", "cause", err)
		}
	}
}

// undoneRotation returns the step towards a newer CA that old had taken and restored has not, or nil.
func undoneRotation(old, restored *state.Trust) *pb.UndoneRotation {
	signer := restored.Issuers[0]
	for i, issuer := range old.Issuers {
		id := ca.IssuerID(issuer)
		lost := restored.Chain.Find(id) == nil || i == 0
		if lost && id != ca.IssuerID(signer) && !issuer.NotBefore.Before(signer.NotBefore) && !slices.ContainsFunc(restored.Succession, func(link *x509.Certificate) bool { return ca.IssuerID(link) == id }) {
			retired := !slices.ContainsFunc(old.Issuers, func(cert *x509.Certificate) bool { return ca.IssuerID(cert) == ca.IssuerID(signer) })
			return &pb.UndoneRotation{IssuerId: id, IssuerName: issuer.Subject.CommonName, SignerId: ca.IssuerID(signer), Retired: retired}
		}
	}
	return nil
}

// swap keeps the old replica, which may be the only account of the lost changes. Readers wait meanwhile.
func (r *Replica) swap(ctx context.Context, partial string) error {
	r.mu.Lock()
	_ = r.db.Close() // All that it holds is on disk.
	r.db = nil
	var head uint64
	moved, err := durable.SetAside(r.path(), filepath.Join(r.opts.Dir, asideDirName))
	if err == nil {
		err = r.install(partial)
	}
	if err == nil {
		r.db, head, err = r.openWhole(ctx)
	}
	r.mu.Unlock()
	if err != nil {
		return err
	}
	r.publish(ctx, Update{Revision: head, Reset: true})
	r.opts.Logger.Warn("the authority was restored from a backup; following it, and handing over the decisions that it lacks",
		"losses", len(r.holdover.Load().GetLosses()), "old_replica", moved)
	r.link.changed.Broadcast()
	return nil
}
