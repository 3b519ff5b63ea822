package store

import (
	"context"
	"errors"
	"fmt"
)

const (
	formatKey = "meta/format"

	currentFormat = "2"
	earlierFormat = "1"
	// migratingFormat is that of a store whose migration has begun. The earlier release refuses it too.
	migratingFormat = "1-to-2"
	// movedFormat is that of a store whose contents live on elsewhere.
	movedFormat = "moved"
)

// ErrFormat means that a database is not in the format of this release.
var ErrFormat = errors.New("the store cannot be read")

// Migration brings the contents of a store from the earlier format to the current one, in as many
// updates as it likes. It must be able to carry on after any of them, and to run in two processes at once.
type Migration func(context.Context, *Store) error

// Outdated reports whether Open would migrate a database.
func Outdated(ctx context.Context, backend Backend) (outdated bool, err error) {
	err = backend.View(ctx, func(r Reader) error {
		outdated = isOutdated(r)
		return nil
	})
	return outdated, err
}

func isOutdated(r Reader) bool {
	format := string(r.Get(formatKey))
	return format == earlierFormat || format == migratingFormat
}

// settleFormat leaves the store in the current format, or fails.
func (s *Store) settleFormat(ctx context.Context, migrate Migration) error {
	// A database that is current opens without the write lock, which a commit that waits for a standby may hold.
	var current, outdated bool
	if err := s.View(ctx, func(r Reader) error {
		current, outdated = string(r.Get(formatKey)) == currentFormat, isOutdated(r)
		return nil
	}); err != nil || current {
		return err
	}
	if !outdated {
		return s.backend.Update(ctx, stampEmpty)
	}
	if shared, ok := s.backend.(Shared); ok {
		if err := shared.FenceEarlierRelease(ctx); err != nil {
			return err
		}
	}
	advance := func(to string) error {
		return s.Update(ctx, func(w Writer) error {
			if isOutdated(w) {
				w.Put(formatKey, []byte(to))
			}
			return nil
		})
	}
	err := advance(migratingFormat)
	if err == nil {
		err = migrate(ctx, s)
	}
	if err == nil {
		err = advance(currentFormat)
	}
	if err != nil {
		return fmt.Errorf("migrate the store to format %s, which the next start carries on with: %w", currentFormat, err)
	}
	return nil
}

// stampEmpty gives a new database the current format, and says what is wrong with any other.
func stampEmpty(w Writer) error {
	switch stored := w.Get(formatKey); string(stored) {
	case currentFormat:
		return nil
	case movedFormat:
		return fmt.Errorf("%w: it was moved to PostgreSQL and lacks what was revoked since; serve that database with --store", ErrFormat)
	case "":
		for range w.Scan("", "") {
			return fmt.Errorf("%w: it has data but no format version, so it is damaged or not ours; make a new data directory from a backup with `fleetpki restore`", ErrFormat)
		}
		w.Put(formatKey, []byte(currentFormat))
		return nil
	default:
		return fmt.Errorf("%w: it has format %q and this fleetpki reads formats up to %s; run the release that wrote it, or a later one", ErrFormat, stored, currentFormat)
	}
}

// MarkMoved is an update after which Open refuses the database.
func MarkMoved(w Writer) error {
	w.Put(formatKey, []byte(movedFormat))
	return nil
}
