package state

import (
	"context"
	"log/slog"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

const (
	// migrationStep is how many keys one transaction moves, which is all that a kill can undo.
	migrationStep = 10_000
	// progressInterval keeps the lines of a long migration few.
	progressInterval = 2 * time.Second
)

// formerTables are the indexes of format 1 that format 2 lays out differently. The records and the log
// are the same in both. An entry leaves its table in the transaction that writes its successor.
var formerTables = []struct {
	prefix, what string
	move         func(tx *Tx, entries []string)
}{
	{"holder/", "the index of certificates", moveHolders},
	{"history/", "the index of the audit trail", moveHistory},
}

// migrate is the [store.Migration] of an authority's store, and of a replica.
func migrate(ctx context.Context, s *store.Store) error {
	slog.InfoContext(ctx, "migrating the store from format 1 to format 2; if this is interrupted, the next start carries on")
	total, reported := 0, time.Now()
	for _, table := range formerTables {
		for moved, after := migrationStep, ""; moved == migrationStep; total += moved {
			if err := s.Update(ctx, func(w store.Writer) error {
				tx := &Tx{View: View{r: w}, w: w}
				entries := tx.page(table.prefix, Range{After: after, Limit: migrationStep})
				table.move(tx, entries)
				for _, after = range entries {
					w.Delete(table.prefix + after)
				}
				moved = len(entries)
				return tx.err
			}); err != nil {
				return err
			}
			if time.Since(reported) > progressInterval {
				slog.InfoContext(ctx, "migrating "+table.what, "entries_moved", total+moved)
				reported = time.Now()
			}
		}
	}
	slog.InfoContext(ctx, "migrated the store", "entries_moved", total)
	return nil
}

// moveHolders takes entries of the form role / name NUL issuer id / serial.
func moveHolders(tx *Tx, entries []string) {
	keys := make([]string, len(entries))
	for i, entry := range entries {
		_, serial, _ := strings.Cut(entry, "\x00")
		keys[i] = issuancePrefix + serial
	}
	tx.prefetch(keys)
	for i, entry := range entries {
		holder, serial, _ := strings.Cut(entry, "\x00")
		role, name, _ := strings.Cut(holder, "/")
		if role == "0" {
			continue // A serial that an import knew only from the CRL has no holder.
		}
		// A damaged record must not keep the authority from starting. Whoever reads it will report it.
		issuance, section := &pb.Issuance{}, unrevokedSection
		if proto.Unmarshal(tx.r.Get(keys[i]), issuance) == nil && issuance.GetGrant().GetName() == name {
			section = sectionOf(issuance)
		}
		if issuance.GetPruned() {
			tx.applyIssuance(issuance) // A frontend of the earlier release took the deletion for a record.
			continue
		}
		tx.w.Put(issuedPrefix+holder+section+serial, present)
	}
}

// moveHistory takes entries of the form name NUL revision.
func moveHistory(tx *Tx, entries []string) {
	for _, entry := range entries {
		name, text, _ := strings.Cut(entry, "\x00")
		revision, _ := strconv.ParseUint(text, 16, 64)
		tx.w.Put(historyKey(name, revision), present)
	}
}
