package mirror

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
	"github.com/fleetpki/fleetpki/keystore"
)

// The layout of the ledger.
const (
	pkiDirKey     = "pki-dir"   // the directory that was taken over
	rotationKey   = "rotation"  // present while a rotation is pending
	mirroredTable = "mirrored/" // id: an entry
	begunTable    = "begun/"    // id: the entry of a file that may have been written since
	cacheTable    = "cache/"    // id: its cache has yet to be cleared
	localTable    = "local/"    // id: the text of a key accepted locally, yet to be offered
	asideTable    = "aside/"    // state / id: where its last foreign file went
)

var present = []byte{1}

// entry describes the file that was last mirrored for an id. The zero entry means none.
type entry struct {
	state            keystore.State
	identity, digest string
}

func entryOf(claim keystore.Claim) entry {
	if claim == (keystore.Claim{}) {
		return entry{}
	}
	return entry{claim.State, claim.Identity, digest(claim.Text)}
}

func readEntry(r store.Reader, table, id string) entry {
	fields := strings.Fields(string(r.Get(table + id)))
	if len(fields) != 3 {
		return entry{}
	}
	return entry{keystore.State(fields[0]), fields[1], fields[2]}
}

func writeEntry(w store.Writer, table, id string, e entry) {
	if e == (entry{}) {
		w.Delete(table + id)
		return
	}
	w.Put(table+id, fmt.Appendf(nil, "%s %s %s", e.state, e.identity, e.digest))
}

// ledger is the mirror's memory across restarts: which files are its own, and
// what it has yet to do. It is apart from the replica, which may be rebuilt.
type ledger struct {
	path    string
	backend store.Backend
}

// LedgerPath is where a mirror keeps its memory, in a frontend's directory.
func LedgerPath(dir string) string { return filepath.Join(dir, "salt-mirror.db") }

func openLedger(ctx context.Context, dir string, logger *slog.Logger) (*ledger, error) {
	l := &ledger{path: LedgerPath(dir)}
	damage := l.open(ctx)
	if !errors.Is(damage, bolt.ErrDamaged) {
		return l, damage
	}
	moved, err := durable.SetAside(l.path, datadir.Dir(dir).SetAside())
	if err != nil {
		return nil, err
	}
	logger.Warn("the record of mirrored Salt keys is damaged, so it was set aside and the pki_dir is taken over afresh", "cause", damage, "moved_to", moved)
	if err := l.open(ctx); err != nil {
		return nil, err
	}
	// The damaged one may have held a pending rotation.
	if err := l.update(ctx, func(w store.Writer) { w.Put(rotationKey, present) }); err != nil {
		l.close()
		return nil, err
	}
	return l, nil
}

// open reads the whole file, so that a restart is the cure for any damage.
func (l *ledger) open(ctx context.Context) (err error) {
	if l.backend, err = bolt.Open(l.path); err != nil {
		return err
	}
	err = l.backend.View(ctx, func(r store.Reader) error {
		for range r.Scan("", "") { //nolint:revive // Visiting each page is the check.
		}
		return nil
	})
	if err != nil {
		l.close()
	}
	return err
}

// close can lose nothing, since every update is already on disk.
func (l *ledger) close() { _ = l.backend.Close() }

func (l *ledger) view(ctx context.Context, fn func(store.Reader)) error {
	return l.explain(l.backend.View(ctx, func(r store.Reader) error {
		fn(r)
		return nil
	}))
}

// update costs a sync only if fn writes.
func (l *ledger) update(ctx context.Context, fn func(store.Writer)) error {
	return l.explain(l.backend.Update(ctx, func(w store.Writer) error {
		fn(w)
		return nil
	}))
}

func (l *ledger) explain(err error) error {
	if err == nil {
		return nil
	}
	return errkind.WithFix("make room on its disk; if there is room, restart the frontend", "%s: %w", l.path, err)
}

func (l *ledger) get(ctx context.Context, key string) (value string, err error) {
	err = l.view(ctx, func(r store.Reader) { value = string(r.Get(key)) })
	return value, err
}

// eachPage visits a table's ids, a batch at a time and outside any transaction, so visit may update the ledger.
func (l *ledger) eachPage(ctx context.Context, table string, visit func(ids []string) error) error {
	for after := ""; ; {
		var ids []string
		err := l.view(ctx, func(r store.Reader) {
			for key := range r.Scan(table, table+after) {
				if ids = append(ids, strings.TrimPrefix(key, table)); len(ids) == batchSize {
					return
				}
			}
		})
		if err != nil || len(ids) == 0 {
			return err
		}
		after = ids[len(ids)-1]
		if err := visit(ids); err != nil {
			return err
		}
	}
}
