package replica

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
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
				// A loss that an admin waived in the epoch that ends here is not carried over.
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
		keep(id, list.Raw())
	}
	for _, issuer := range restored.Trust().Issuers {
		// Without a sound one, the revocations under a CA that the restore brought back are only this frontend's word.
		der, _ := os.ReadFile(r.retiredCRLPath(ca.IssuerID(issuer)))
		if crl, err := ca.ParseCRL(der); err == nil && restored.Trust().Chain.IssuerOfCRL(crl) == issuer {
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
		if err := durable.WriteFile(r.retiredCRLPath(id), list.Raw(), 0o600); err != nil {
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
			retired := !old.IssuesLeaves(ca.IssuerID(signer))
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
	moved, err := durable.SetAside(r.path(), datadir.Dir(r.opts.Dir).SetAside())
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

// holdoverName is a file of its own, so that it outlives a damaged replica.
const holdoverName = "holdover"

// holdover is what outlasts a restore, ready for use. It never changes once made.
type holdover struct {
	*pb.Holdover
	denied *state.DenyList
	// lists has the oldest CRL of each issuer.
	lists map[string]*x509.RevocationList
}

func newHoldover(stored *pb.Holdover) (*holdover, error) {
	h := &holdover{stored, state.NewDenyList(stored.GetLosses()), map[string]*x509.RevocationList{}}
	for _, crl := range slices.Backward(stored.GetCrls()) {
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
	data, err := textfile.ReadRegular(r.holdoverPath())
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

// lastRelease is where the holdover was last compared with the replica.
type lastRelease struct {
	trust *state.Trust
	// records counts those that have been applied since.
	records int
}

// release drops the losses and CRLs that the replica has made good. It reads and writes the whole holdover, so it waits for
// half as many records as there are losses, which keeps the cost linear. Until then the deny list looks
// for itself whether a loss still stands. After a failure all is kept as before.
func (r *Replica) release(ctx context.Context, update Update) {
	h, trust := r.holdover.Load(), r.db.Trust()
	for _, change := range update.Changes {
		r.released.records += len(change.GetRecords())
	}
	newCRLs := len(h.GetCrls()) > 0 && trust != r.released.trust
	if len(h.GetLeftEpochIds()) == 0 || !update.Reset && !newCRLs && 2*r.released.records < max(len(h.GetLosses()), 1) {
		return
	}
	kept := &pb.Holdover{LeftEpochIds: h.GetLeftEpochIds(), Crls: h.GetCrls()}
	// The rotation has been repeated once the CA of the restore is as far gone as it had been.
	if at := slices.IndexFunc(trust.Issuers, func(cert *x509.Certificate) bool { return ca.IssuerID(cert) == h.GetUndone().GetSignerId() }); at == 0 || at > 0 && h.GetUndone().GetRetired() {
		kept.Undone = h.GetUndone()
	}
	err := r.db.View(ctx, func(v *state.View) error {
		now := r.surelyReached(trust)
		kept.Losses = slices.DeleteFunc(slices.Clone(h.GetLosses()), func(loss *pb.Loss) bool { return v.Resolved(loss, now) })
		if newCRLs || update.Reset {
			kept.Crls = slices.DeleteFunc(slices.Clone(h.GetCrls()), func(crl *pb.CRL) bool { return replaced(v, trust, crl, h.GetUndone()) })
		}
		return nil
	})
	if err == nil && (len(kept.GetLosses()) < len(h.GetLosses()) || len(kept.GetCrls()) < len(h.GetCrls()) || kept.GetUndone() != h.GetUndone()) {
		err = r.saveHoldover(kept)
	}
	if err == nil {
		r.released = lastRelease{trust: trust}
	} else if ctx.Err() == nil {
		r.opts.Logger.Error("cannot note what was settled after the restore, so its CRLs stay as they are", "cause", err)
	}
}

// surelyReached is a time that both this clock and the authority's have passed, so
// that one wrong clock makes no revoked certificate count as expired.
func (r *Replica) surelyReached(trust *state.Trust) time.Time {
	return slices.MinFunc([]time.Time{r.opts.Now(), trust.Dated()}, time.Time.Compare)
}

// replaced reports whether the replica's own CRL may be served in place of one that is held over.
func replaced(v *state.View, trust *state.Trust, held *pb.CRL, undone *pb.UndoneRotation) bool {
	id := held.GetIssuerId()
	next := trust.Lists[id]
	if next == nil {
		// The CA of a rotation that was undone may be published again.
		return id != undone.GetIssuerId()
	}
	der := next.Raw()
	if bytes.Equal(der, held.GetDer()) {
		return true
	}
	old, oldErr := ca.ParseCRL(held.GetDer())
	list, err := ca.ParseCRL(der)
	if oldErr != nil || err != nil || ca.CompareCRLs(list, old) <= 0 {
		return false
	}
	if !slices.Contains(v.Chain().GetIssuerIds(), id) {
		return true
	}
	listed := make(map[string]bool, len(list.RevokedCertificateEntries))
	for _, entry := range list.RevokedCertificateEntries {
		listed[string(entry.SerialNumber.Bytes())] = true
	}
	return !slices.ContainsFunc(old.RevokedCertificateEntries, func(entry x509.RevocationListEntry) bool {
		serial := entry.SerialNumber.Bytes()
		if listed[string(serial)] {
			return false
		}
		known := v.Issuance(id, serial)
		expired := known.GetNotAfter() != nil && known.GetNotAfter().AsTime().Before(list.ThisUpdate)
		letStand := known.GetRevocation() == nil && v.Waived(&pb.Loss{Issuance: &pb.Issuance{IssuerId: id, Serial: serial, Revocation: &pb.Revocation{}}})
		return !expired && !letStand
	})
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
		denied := r.holdover.Load().denied
		if peer, err = db.Identify(ctx, conn); err != nil {
			return err
		}
		return denied.Check(ctx, db, peer)
	}); err != nil {
		return state.Peer{}, err
	}
	return peer, nil
}
