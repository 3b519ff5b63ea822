package state

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

// replayPage bounds the memory of a replay, and how long it keeps a reader open.
const replayPage = 2 << 20

// replayedTables are all that follows from the log alone.
var replayedTables = []string{
	chainKey, hostPrefix, issuancePrefix, minionPrefix, masterPrefix, masterSigningKey, epochKey, waiverPrefix,
	keysDigestKey, statePrefix, countPrefix, holderPrefix, serverPrefix, revokedPrefix, revokedAtPrefix,
}

// FaultError is something that no sound store has.
type FaultError struct {
	// Revision is the log entry at fault, or zero.
	Revision uint64
	cause    string
}

func (f *FaultError) Error() string { return f.cause }

func faultf(revision uint64, format string, args ...any) error {
	return &FaultError{revision, fmt.Sprintf(format, args...)}
}

// Verify replays the log into scratch, which must be empty, and checks that the
// result is this store and keeps every invariant. It returns the last sound
// position, and the first [FaultError] if there is one. Changes may go on meanwhile.
func (db *DB) Verify(ctx context.Context, scratch *DB) (head store.Position, err error) {
	var crls *pb.CRLSet
	for done := false; !done && err == nil; {
		err = db.View(ctx, func(v *View) error {
			page, fault := v.soundEntries(head)
			if _, err := scratch.Follow(ctx, page, nil); err != nil {
				return err
			}
			if n := len(page); n > 0 {
				head = store.Position{Revision: page[n-1].GetRevision(), Hash: page[n-1].GetHash()}
			}
			if done = head.Revision >= v.Head().Revision; fault != nil || !done {
				return fault
			}
			if _, beyond := store.EntryAt(v.r, head.Revision+1); beyond || !head.Equal(v.Head()) {
				return faultf(head.Revision, "the store's head is not the last entry of its log; it was altered after entry %d", head.Revision)
			}
			crls = v.CRLs()
			return scratch.View(ctx, v.compare)
		})
	}
	if err == nil {
		err = scratch.View(ctx, func(v *View) error { return v.checkInvariants(crls, db.now()) })
	}
	if errors.Is(err, ErrDamaged) {
		err = faultf(0, "%v", err)
	}
	return head, err
}

// soundEntries returns a page of the entries after a position, up to the first that is at fault.
func (v *View) soundEntries(after store.Position) (page []*pb.LogEntry, fault error) {
	head := v.Head().Revision
	for size := 0; size < replayPage && after.Revision < head; {
		revision := after.Revision + 1
		entry, found := store.EntryAt(v.r, revision)
		change := &pb.Change{}
		switch after = after.Next(entry.Payload); {
		case !found:
			return page, faultf(revision, "entry %d is missing from the log", revision)
		case !entry.Equal(after):
			return page, faultf(revision, "entry %d does not match its hash, so it has been altered", revision)
		case proto.Unmarshal(entry.Payload, change) != nil:
			return page, faultf(revision, "entry %d cannot be decoded", revision)
		}
		for _, event := range change.GetEvents() {
			if event.GetName() != "" && v.r.Get(historyKey(event.GetName(), revision)) == nil {
				return page, faultf(revision, "entry %d is missing from the history of %q", revision, event.GetName())
			}
		}
		page = append(page, &pb.LogEntry{Revision: revision, Hash: after.Hash, Change: slices.Clone(entry.Payload)})
		size += len(entry.Payload) + 1
	}
	return page, nil
}

// compare names the first record in which v is not what the log made of replayed.
func (v *View) compare(replayed *View) error {
	for _, table := range replayedTables {
		if key, what := firstDifference(v.r.Scan(table, ""), replayed.r.Scan(table, "")); key != "" {
			return faultf(0, "the record %q %s, so the store was changed behind the log's back", key, what)
		}
	}
	return nil
}

func firstDifference(stored, replayed iter.Seq2[string, []byte]) (key, what string) {
	const lost = "is in the log but not in the store"
	next, stop := iter.Pull2(replayed)
	defer stop()
	for key, value := range stored {
		switch wantKey, want, ok := next(); {
		case !ok || wantKey > key:
			return key, "is in the store but not in the log"
		case wantKey < key:
			return wantKey, lost
		case !bytes.Equal(value, want):
			return key, "is not what the log says"
		}
	}
	key, _, _ = next()
	return key, lost
}
