package state

import (
	"context"
	"fmt"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

// recordTables are the public records, in key order.
var recordTables = []struct {
	prefix string
	decode func(v *View, key string, value []byte) *pb.Record
}{
	{chainKey, func(v *View, key string, value []byte) *pb.Record {
		return &pb.Record{Value: &pb.Record_Chain{Chain: decode[pb.Chain](v, key, value)}}
	}},
	{epochKey, func(v *View, key string, value []byte) *pb.Record {
		return &pb.Record{Value: &pb.Record_Epoch{Epoch: decode[pb.Epoch](v, key, value)}}
	}},
	{hostPrefix, func(v *View, key string, value []byte) *pb.Record {
		return &pb.Record{Value: &pb.Record_Host{Host: redact(decode[pb.Host](v, key, value))}}
	}},
	{issuancePrefix, func(v *View, key string, value []byte) *pb.Record {
		return &pb.Record{Value: &pb.Record_Issuance{Issuance: decode[pb.Issuance](v, key, value)}}
	}},
	{minionPrefix, func(v *View, key string, value []byte) *pb.Record {
		return &pb.Record{Value: &pb.Record_Minion{Minion: decode[pb.Minion](v, key, value)}}
	}},
	{masterPrefix, func(v *View, key string, value []byte) *pb.Record {
		return &pb.Record{Value: &pb.Record_Master{Master: decode[pb.Master](v, key, value)}}
	}},
	{masterSigningKey, func(v *View, key string, value []byte) *pb.Record {
		return &pb.Record{Value: &pb.Record_MasterSigning{MasterSigning: decode[pb.MasterSigning](v, key, value)}}
	}},
	{waiverPrefix, func(v *View, key string, value []byte) *pb.Record {
		return &pb.Record{Value: &pb.Record_Waiver{Waiver: decode[pb.Waiver](v, key, value)}}
	}},
}

// Records returns about maxBytes of public records after a cursor, which is
// empty at first, and the cursor for the next page. The last page is empty.
func (v *View) Records(cursor string, maxBytes int) (records []*pb.Record, next string) {
	for _, table := range recordTables {
		for key, value := range v.r.Scan(table.prefix, cursor) {
			records, cursor = append(records, table.decode(v, key, value)), key
			if maxBytes -= len(value); maxBytes <= 0 {
				return records, cursor
			}
		}
	}
	return records, cursor
}

// Load writes one page of a snapshot into a new replica.
func (db *DB) Load(ctx context.Context, records []*pb.Record) error {
	return db.update(ctx, func(tx *Tx) error {
		for _, record := range records {
			tx.apply(record)
		}
		return nil
	})
}

// StartAt sets the position from which a replica that was loaded will Follow.
func (db *DB) StartAt(ctx context.Context, p store.Position) error {
	return db.update(ctx, func(tx *Tx) error {
		store.SetHead(tx.w, p)
		return nil
	})
}

// Follow applies the next entries of the authority's log to a replica, and crls
// unless nil, in one transaction. It returns the changes. It fails with a
// Conflict if the entries do not continue the replica's history, or if a CRL
// would go back.
func (db *DB) Follow(ctx context.Context, entries []*pb.LogEntry, crls *pb.CRLSet) ([]*pb.Change, error) {
	changes := make([]*pb.Change, len(entries))
	err := db.update(ctx, func(tx *Tx) error {
		for i, entry := range entries {
			changes[i] = &pb.Change{}
			if err := tx.follow(entry, changes[i]); err != nil {
				return err
			}
		}
		return tx.followCRLs(crls)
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

func (tx *Tx) followCRLs(next *pb.CRLSet) error {
	if next == nil {
		return nil
	}
	held := tx.CRLs()
	if next.GetGeneration() == held.GetGeneration() {
		return nil
	}
	if next.GetGeneration() < held.GetGeneration() {
		return errkind.Conflict.Errorf("the authority sent older CRLs than this replica holds")
	}
	// Stored, an unreadable list would keep the replica from opening again.
	for _, crl := range next.GetCrls() {
		if _, _, err := ca.OutlineCRL(crl.GetDer()); err != nil {
			return fmt.Errorf("the authority sent an unreadable CRL: %w", err)
		}
	}
	tx.putCRLSet(next)
	return nil
}
