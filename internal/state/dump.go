package state

import (
	"context"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

// voidedTables are not restored: what was spent or withdrawn since the backup would work again,
// and a doubt about the clock was about another machine's.
var voidedTables = []string{tokenPrefix, redemptionPrefix, sessionPrefix, leapPrefix}

// Dump passes every key of the store to write, about maxBytes at a time.
// write must not wait for the network.
func (v *View) Dump(maxBytes int, write func([]*pb.StoreEntry) error) error {
	var page []*pb.StoreEntry
	size := 0
	for key, value := range v.r.Scan("", "") {
		page = append(page, &pb.StoreEntry{Key: []byte(key), Value: slices.Clone(value)})
		if size += len(key) + len(value); size >= maxBytes {
			if err := write(page); err != nil {
				return err
			}
			page, size = nil, 0
		}
	}
	if len(page) == 0 {
		return nil
	}
	return write(page)
}

// HeadTime returns when the last change was made.
func (v *View) HeadTime() time.Time { return v.TimeOf(v.Head().Revision) }

// TimeOf is when the change with a revision was made.
func (v *View) TimeOf(revision uint64) time.Time {
	entry, _ := store.EntryAt(v.r, revision)
	return decode[pb.Change](v, "a log entry", entry.Payload).GetTime().AsTime()
}

// LoadDump writes one page of a dump into a new store, without tokens and
// sessions. After the last, the store must be opened again.
func (db *DB) LoadDump(ctx context.Context, entries []*pb.StoreEntry) error {
	return db.update(ctx, func(tx *Tx) error {
		for _, entry := range entries {
			key := string(entry.GetKey())
			if !slices.ContainsFunc(voidedTables, func(table string) bool { return strings.HasPrefix(key, table) }) {
				tx.w.Put(key, entry.GetValue())
			}
		}
		return nil
	})
}
