package state

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

// recordTables are the public records, in key order.
var recordTables = []struct {
	prefix string
	// export is the kind of export that the table belongs to, if any.
	export pb.Kind
	decode func(v *View, key string, value []byte) *pb.Record
}{
	{chainKey, pb.Kind_KIND_PUPPET, func(v *View, key string, value []byte) *pb.Record {
		return &pb.Record{Value: &pb.Record_Chain{Chain: decode[pb.Chain](v, key, value)}}
	}},
	{epochKey, pb.Kind_KIND_UNSPECIFIED, func(v *View, key string, value []byte) *pb.Record {
		return &pb.Record{Value: &pb.Record_Epoch{Epoch: decode[pb.Epoch](v, key, value)}}
	}},
	{hostPrefix, pb.Kind_KIND_PUPPET, func(v *View, key string, value []byte) *pb.Record {
		return &pb.Record{Value: &pb.Record_Host{Host: redact(decode[pb.Host](v, key, value))}}
	}},
	{issuancePrefix, pb.Kind_KIND_PUPPET, func(v *View, key string, value []byte) *pb.Record {
		return &pb.Record{Value: &pb.Record_Issuance{Issuance: decode[pb.Issuance](v, key, value)}}
	}},
	{minionPrefix, pb.Kind_KIND_SALT, func(v *View, key string, value []byte) *pb.Record {
		return &pb.Record{Value: &pb.Record_Minion{Minion: decode[pb.Minion](v, key, value)}}
	}},
	{masterPrefix, pb.Kind_KIND_UNSPECIFIED, func(v *View, key string, value []byte) *pb.Record {
		return &pb.Record{Value: &pb.Record_Master{Master: decode[pb.Master](v, key, value)}}
	}},
	{masterSigningKey, pb.Kind_KIND_UNSPECIFIED, func(v *View, key string, value []byte) *pb.Record {
		return &pb.Record{Value: &pb.Record_MasterSigning{MasterSigning: decode[pb.MasterSigning](v, key, value)}}
	}},
	{waiverPrefix, pb.Kind_KIND_UNSPECIFIED, func(v *View, key string, value []byte) *pb.Record {
		return &pb.Record{Value: &pb.Record_Waiver{Waiver: decode[pb.Waiver](v, key, value)}}
	}},
}

// Records returns about maxBytes of public records after a cursor, which is
// empty at first, and the cursor for the next page. Only the last page is empty.
func (v *View) Records(cursor string, maxBytes int) (records []*pb.Record, next string) {
	return v.RecordsOf(pb.Kind_KIND_UNSPECIFIED, cursor, maxBytes)
}

// RecordsOf is [View.Records] for the records of one kind of export.
func (v *View) RecordsOf(export pb.Kind, cursor string, maxBytes int) (records []*pb.Record, next string) {
	for _, table := range recordTables {
		if export != pb.Kind_KIND_UNSPECIFIED && export != table.export {
			continue
		}
		for key, value := range v.r.Scan(table.prefix, cursor) {
			records, cursor = append(records, table.decode(v, key, value)), key
			if maxBytes -= len(value); maxBytes <= 0 {
				return records, cursor
			}
		}
	}
	return records, cursor
}

// Follow applies the next entries of the authority's log to a replica, and crls
// unless nil, with their new pages, in one transaction. It returns the changes. It fails with a
// Conflict if the entries do not continue the replica's history, or if a CRL
// would go back.
func (db *DB) Follow(ctx context.Context, entries []*pb.LogEntry, crls *pb.CRLSet, pages ...[]byte) ([]*pb.Change, error) {
	changes := make([]*pb.Change, len(entries))
	err := db.update(ctx, func(tx *Tx) error {
		for i, entry := range entries {
			changes[i] = &pb.Change{}
			if err := tx.follow(entry, changes[i]); err != nil {
				return err
			}
		}
		return tx.followCRLs(crls, pages)
	})
	if err != nil {
		return nil, err
	}
	return changes, nil
}

func (tx *Tx) follow(entry *pb.LogEntry, change *pb.Change) error {
	next := tx.Head().Next(entry.GetChange())
	if !next.Equal(store.Position{Revision: entry.GetRevision(), Hash: entry.GetHash()}) {
		return errkind.Conflict.Errorf("entry %d of the authority's log does not follow entry %d of this replica", entry.GetRevision(), next.Revision-1)
	}
	if err := proto.Unmarshal(entry.GetChange(), change); err != nil {
		return fmt.Errorf("decode log entry %d: %w", entry.GetRevision(), err)
	}
	for _, record := range change.GetRecords() {
		tx.apply(record)
	}
	store.SetHead(tx.w, next)
	tx.advanced = true
	return nil
}

// voidedTables are not restored. A token or session that was spent or ended since the
// backup would work again, and a stored [Leap] is about the clock of another machine.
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
