package mirror

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/keystore"
)

// The extension's engine answers a dropfile within moments, and a master without it within a minute.
const firstDropfilePoll, dropfilePoll = 10 * time.Millisecond, 200 * time.Millisecond

// cutoff has the master change its session key after an accepted key has left.
// Until then, a minion that is connected still gets every job sent to '*'.
//
// It asks by a dropfile, and takes two things together as the answer: the master's
// event of a new session key, fired after the key left, and the dropfile's going.
// Anyone can remove a file. An event alone may be that of another master on this
// machine, or one that a minion sent.
type cutoff struct {
	master *Master
	ledger *ledger
	timing timing
	// rotated returns when the master was last seen to change its session key.
	rotated func() time.Time
	hurry   func(enforced uint64)

	// onRecord means that the ledger may say that a rotation is pending, and staleCaches that it lists caches.
	onRecord, staleCaches bool
	// pending holds the removals that no rotation has followed, oldest first.
	pending []removal
	// dropped is when a dropfile was last written for them, and vanished when it
	// was then found gone. asked is when the first was. Each may be zero.
	asked, dropped, vanished time.Time
	// filed is the revision that key files and dropfile reflect, and enforced the one in force.
	filed, enforced uint64
}

// removal is the leaving of accepted keys.
type removal struct {
	at time.Time
	// before is the revision that the key files reflected until then.
	before uint64
}

// maxRemovals bounds what is kept while a master is down. Later ones are merged.
const maxRemovals = 1000

func newCutoff(ctx context.Context, m *Mirror) (*cutoff, error) {
	pending, err := m.ledger.get(ctx, rotationKey)
	c := &cutoff{master: m.opts.Master, ledger: m.ledger, timing: m.timing, rotated: m.opts.Rotated, hurry: m.opts.Hurry, onRecord: pending != "", staleCaches: true}
	if c.onRecord {
		c.keyLeft(0)
	}
	return c, err
}

// schedule records that the accepted key of id is about to leave.
func (c *cutoff) schedule(w store.Writer, id string) {
	w.Put(rotationKey, present)
	c.onRecord = true
	// The id becomes part of a path that is removed.
	if keystore.CheckID(id) == nil {
		w.Put(cacheTable+id, present)
		c.staleCaches = true
	}
}

// keyLeft says that a key for which schedule was called is gone. Until now the key files reflected the revision applied.
func (c *cutoff) keyLeft(applied uint64) {
	if last := len(c.pending) - 1; last >= 0 && (c.pending[last].before == applied || len(c.pending) == maxRemovals) {
		c.pending[last].at = time.Now()
	} else {
		c.pending = append(c.pending, removal{time.Now(), applied})
	}
}

// forget drops the revisions that it knows, since a replica that was replaced may follow another log.
func (c *cutoff) forget() {
	c.filed, c.enforced = 0, 0
	for i := range c.pending {
		c.pending[i].before = 0
	}
}

func (c *cutoff) waiting() bool { return len(c.pending) > 0 }

// nextLook is the pause before the next look for the master's answer.
func (c *cutoff) nextLook() time.Duration {
	return min(max(time.Since(c.dropped)/4, firstDropfilePoll), dropfilePoll)
}

func (c *cutoff) dropfile() durable.File {
	// Masters ignore or discard a dropfile with any other mode, owner or content.
	return durable.File{Path: filepath.Join(c.master.cacheDir, ".dfn"), Data: []byte(c.master.id), Mode: 0o400, Owner: c.master.cacheOwner}
}

// advance does what is pending, given that the key files reflect the revision applied.
func (c *cutoff) advance(ctx context.Context, applied uint64) error {
	err := c.rotate()
	if err == nil && c.vanished.IsZero() {
		c.filed = applied
	}
	if c.waiting() {
		c.enforced = c.pending[0].before
		c.filed = max(c.filed, c.enforced)
		if err == nil && c.vanished.IsZero() && c.hurry != nil {
			c.hurry(c.enforced)
		}
		return err
	}
	c.enforced = applied
	if c.onRecord {
		err = c.ledger.update(ctx, func(w store.Writer) { w.Delete(rotationKey) })
		c.onRecord = err != nil
	}
	return err
}

// rotate strikes off the removals that a rotation has followed, and sees to a dropfile for the rest.
func (c *cutoff) rotate() error {
	if !c.waiting() {
		return nil
	}
	if c.master.cacheDir == "" {
		return errNoCacheDir
	}
	dropfile := c.dropfile()
	if !c.dropped.IsZero() {
		if current, _ := dropfile.Current(); current {
			c.vanished = time.Time{}
			return nil
		}
		if _, err := os.Lstat(dropfile.Path); errors.Is(err, fs.ErrNotExist) && (!c.confirm() || !c.waiting()) {
			return nil
		}
	}
	if err := dropfile.Write(); err != nil {
		return fmt.Errorf("cannot have the Salt master cut off revoked minions: %w", err)
	}
	c.dropped, c.vanished = time.Now(), time.Time{}
	if c.asked.IsZero() {
		c.asked = c.dropped
	}
	return nil
}

// confirm is for a dropfile that is gone, and strikes off the removals that the rotation followed. The master
// removes the dropfile just before it rotates, so this reports false while the event may be on its way.
func (c *cutoff) confirm() bool {
	rotated := c.rotated()
	if !rotated.After(c.pending[0].at) {
		if c.vanished.IsZero() {
			c.vanished = time.Now()
		}
		return time.Since(c.vanished) > c.timing.event
	}
	for c.waiting() && rotated.After(c.pending[0].at) {
		c.pending = c.pending[1:]
	}
	c.asked, c.dropped, c.vanished = time.Time{}, time.Time{}, time.Time{}
	return true
}

// stuck says why the master is overdue, if it is.
func (c *cutoff) stuck() error {
	if c.asked.IsZero() || time.Since(c.asked) < c.timing.stuck {
		return nil
	}
	return fmt.Errorf("the Salt master has not answered %s, which holds the id %q, with a new session key, so revoked minions that are connected still get jobs", c.dropfile().Path, c.master.id)
}

// Filed returns the revision that the key files reflect.
func (m *Mirror) Filed() uint64 {
	if m.resets.Load() != m.resetsSeen.Load() {
		return 0
	}
	return m.filed.Load()
}

// cachePaths are where, in its cachedir, a master keeps what it knows of a minion.
// Up to 3007 that is minions/ID; 3008 has a folder for each kind of data.
func cachePaths(id string) []string {
	return []string{"minions/" + id, "grains/" + id + ".p", "pillar/" + id + ".p", "mine/" + id + ".p", "sessions/" + id, "pillar_cache/" + id}
}

// pillarsByEnvironment returns, by id, the files pillar/ID:PILLARENV.p. Both parts may hold a colon.
func pillarsByEnvironment(root *os.Root, ids []string) (map[string][]string, error) {
	entries, err := fs.ReadDir(root.FS(), "pillar")
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	paths := make(map[string][]string, len(ids))
	for _, id := range ids {
		paths[id] = nil
	}
	for _, entry := range entries {
		for id := entry.Name(); strings.Contains(id, ":"); {
			id = id[:strings.LastIndex(id, ":")]
			if others, wanted := paths[id]; wanted {
				paths[id] = append(others, path.Join("pillar", entry.Name()))
			}
		}
	}
	return paths, err
}

// clearCaches keeps the next key under an id from inheriting its grains and pillar.
func (c *cutoff) clearCaches(ctx context.Context) (failure error) {
	if !c.staleCaches || c.master.cacheDir == "" {
		return nil
	}
	// The master's user owns this tree and we may be root, so no link may lead out of it.
	root, err := os.OpenRoot(c.master.cacheDir)
	if err != nil {
		return err
	}
	defer root.Close()
	err = c.ledger.eachPage(ctx, cacheTable, func(ids []string) error {
		pillars, err := pillarsByEnvironment(root, ids)
		if err != nil {
			return fmt.Errorf("cannot clear minions' caches in %s: %w", c.master.cacheDir, err)
		}
		var cleared []string
		for _, id := range ids {
			var errs []error
			for _, name := range append(cachePaths(id), pillars[id]...) {
				errs = append(errs, root.RemoveAll(name))
			}
			if err := errors.Join(errs...); err != nil {
				failure = fmt.Errorf("cannot clear the cache of minion %q in %s: %w", id, c.master.cacheDir, err)
			} else {
				cleared = append(cleared, id)
			}
		}
		return c.ledger.update(ctx, func(w store.Writer) {
			for _, id := range cleared {
				w.Delete(cacheTable + id)
			}
		})
	})
	failure = cmp.Or(err, failure)
	c.staleCaches = failure != nil
	return failure
}
