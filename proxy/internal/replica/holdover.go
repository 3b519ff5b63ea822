package replica

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/state"
)

// holdoverName is a file of its own, so that it outlives a damaged replica.
const holdoverName = "holdover"

// holdover is what outlasts a restore, ready for use. It never changes once made.
type holdover struct {
	*pb.Holdover
	bar *state.Bar
	// lists has the oldest CRL of each issuer.
	lists map[string]*x509.RevocationList
}

func newHoldover(stored *pb.Holdover) (*holdover, error) {
	h := &holdover{stored, state.NewBar(stored.GetLosses()), map[string]*x509.RevocationList{}}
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

// releaseMark is where the holdover was last compared with the replica.
type releaseMark struct {
	trust *state.Trust
	// records counts those that have been applied since.
	records int
}

// release lets go of what has been settled. It reads and writes the whole holdover, so it waits for
// half as many records as there are losses, which keeps the cost linear. Until then the bar looks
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
		kept.Losses = slices.DeleteFunc(slices.Clone(h.GetLosses()), func(loss *pb.Loss) bool { return v.Settled(loss, now) })
		if newCRLs || update.Reset {
			kept.Crls = slices.DeleteFunc(slices.Clone(h.GetCrls()), func(crl *pb.CRL) bool { return replaced(v, trust, crl, h.GetUndone()) })
		}
		return nil
	})
	if err == nil && (len(kept.GetLosses()) < len(h.GetLosses()) || len(kept.GetCrls()) < len(h.GetCrls()) || kept.GetUndone() != h.GetUndone()) {
		err = r.saveHoldover(kept)
	}
	if err == nil {
		r.released = releaseMark{trust: trust}
	} else if ctx.Err() == nil {
		r.opts.Logger.Error("cannot note what was settled after the restore, so its CRLs stay as they are", "cause", err)
	}
}

// surelyReached is a time that both this clock and the authority's have passed, so
// that one wrong clock makes no revoked certificate count as expired.
func (r *Replica) surelyReached(trust *state.Trust) time.Time {
	return slices.MinFunc([]time.Time{r.opts.Now(), trust.Lists[ca.IssuerID(trust.Issuers[0])].ThisUpdate}, time.Time.Compare)
}

// replaced reports whether the replica's own CRL may be served in place of one that is held over.
func replaced(v *state.View, trust *state.Trust, held *pb.CRL, undone *pb.UndoneRotation) bool {
	id := held.GetIssuerId()
	next := trust.Lists[id]
	if next == nil {
		// The CA of a rotation that was undone may be published again.
		return id != undone.GetIssuerId()
	}
	if bytes.Equal(next.Raw, held.GetDer()) {
		return true
	}
	old, oldErr := ca.ParseCRL(held.GetDer())
	list, err := ca.ParseCRL(next.Raw)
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
		bar := r.holdover.Load().bar
		if peer, err = db.Identify(ctx, conn); err != nil {
			return err
		}
		return bar.Check(ctx, db, peer)
	}); err != nil {
		return state.Peer{}, err
	}
	return peer, nil
}
