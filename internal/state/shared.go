package state

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

// pollInterval bounds the delay of a change whose notification was lost.
const pollInterval = 2 * time.Second

// ErrOvertaken means that the chain or a CRL changed while its successor was being made.
var ErrOvertaken = errkind.Unavailable.Errorf("another authority has just changed the CA or its CRL; try again")

// versions tell which parts of a shared store have changed.
type versions struct{ head, revocations, chain, crls int64 }

// Shared returns the store if other authorities may write to it, and else nil.
func (db *DB) Shared() store.Shared { return db.shared }

// CatchUp brings Trust up to what other authorities committed before the call,
// and wakes those who wait for a change.
func (db *DB) CatchUp(ctx context.Context) error {
	if db.shared == nil {
		return nil
	}
	_, err := db.catchingUp.Do(ctx, struct{}{})
	return err
}

func (db *DB) catchUp(ctx context.Context) error {
	found, err := db.shared.Versions(ctx, store.HeadKey, revokedAtPrefix, chainKey, crlsKey)
	if err != nil {
		return err
	}
	now := versions{found[0], found[1], found[2], found[3]}
	db.seenMu.Lock()
	defer db.seenMu.Unlock()
	newTrust := now.chain != db.seen.chain || now.crls != db.seen.crls
	if newTrust {
		if err := db.reloadTrust(ctx); err != nil {
			return err
		}
	}
	if newTrust || now.revocations != db.seen.revocations {
		db.revoked.Broadcast()
	}
	if now != db.seen {
		db.changed.Broadcast()
	}
	db.seen = now
	return nil
}

func (db *DB) watchOthers(ctx context.Context) {
	for ctx.Err() == nil {
		committed := db.shared.Committed()
		if db.CatchUp(ctx) != nil {
			// Streams then fail on their next read, and go to an authority that has its database.
			db.revoked.Broadcast()
			db.changed.Broadcast()
		}
		select {
		case <-committed:
		case <-time.After(pollInterval):
		case <-ctx.Done():
		}
	}
}

// TrustLock is for whoever prepares a change of the chain or its CRLs. It keeps
// out the rest of this process. If another authority changes the chain
// meanwhile, or stores a later CRL, the change fails with ErrOvertaken.
func (db *DB) TrustLock() sync.Locker { return trustLock{db} }

type trustLock struct{ db *DB }

func (l trustLock) Lock() {
	l.db.preparing.Lock()
	if l.db.shared != nil {
		// After a failure the basis may be old, which the commit then finds.
		_ = l.db.CatchUp(context.Background())
		l.db.basis.Store(l.db.Trust())
	}
}

func (l trustLock) Unlock() {
	l.db.basis.Store(nil)
	l.db.preparing.Unlock()
}

// touchTrust comes before each write to the chain or the CRLs.
func (tx *Tx) touchTrust() {
	if tx.basis != nil && !tx.touchedTrust && !tx.basis.hasChain(tx.Chain()) {
		tx.fail(ErrOvertaken)
	}
	tx.touchedTrust = true
}

// checkLater fails the transaction unless each CRL has a higher number than the
// one that it replaces, and reaches as far into the log.
func (tx *Tx) checkLater(stored, next []*pb.CRL) {
	for _, crl := range next {
		i := slices.IndexFunc(stored, func(old *pb.CRL) bool { return old.GetIssuerId() == crl.GetIssuerId() })
		if i < 0 || bytes.Equal(stored[i].GetDer(), crl.GetDer()) {
			continue
		}
		old, _, oldErr := ca.OutlineCRL(stored[i].GetDer())
		list, _, err := ca.OutlineCRL(crl.GetDer())
		numbered := oldErr == nil && err == nil && old.Number != nil && list.Number != nil
		// The list of an outside CA has no revision.
		behind := crl.GetRevision() != 0 && crl.GetRevision() < stored[i].GetRevision()
		if behind || numbered && list.Number.Cmp(old.Number) <= 0 {
			tx.fail(ErrOvertaken)
		}
	}
}
