package state

import (
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

func (tx *Tx) appendEntry(change *pb.Change) {
	payload, err := proto.Marshal(change)
	if err != nil {
		tx.fail(fmt.Errorf("encode a change: %w", err))
		return
	}
	head := store.Append(tx.w, payload)
	for _, event := range change.GetEvents() {
		if event.GetName() != "" {
			tx.w.Put(historyKey(event.GetName(), head.Revision), present)
		}
	}
	tx.advanced = true
}

func historyTable(name string) string { return historyPrefix + name + "\x00" }

func historyKey(name string, revision uint64) string {
	return fmt.Sprintf("%s%016x", historyTable(name), revision)
}

// Entries returns the log after a revision, stopping once it has maxBytes.
func (v *View) Entries(after uint64, maxBytes int) []*pb.LogEntry {
	var entries []*pb.LogEntry
	for entry := range store.Entries(v.r, after) {
		entries = append(entries, &pb.LogEntry{Revision: entry.Revision, Hash: slices.Clone(entry.Hash), Change: slices.Clone(entry.Payload)})
		if maxBytes -= len(entry.Payload); maxBytes <= 0 {
			break
		}
	}
	if len(entries) == 0 && after < v.Head().Revision {
		v.fail(fmt.Errorf("%w: the log lacks entry %d", ErrDamaged, after+1))
	}
	return entries
}

// Passed reports whether the log goes through a position.
func (v *View) Passed(p store.Position) bool {
	entry, _ := store.EntryAt(v.r, p.Revision)
	return entry.Equal(p)
}
