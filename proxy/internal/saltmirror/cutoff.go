package saltmirror

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/fleetpki/fleetpki/internal/durable"
	"github.com/fleetpki/fleetpki/internal/store"
	"github.com/fleetpki/fleetpki/keystore"
)

const dropfilePoll = 200 * time.Millisecond

// cutoff has the master rotate its session key after an accepted key has left.
// Until then, a minion that is connected still gets every job sent to '*'.
type cutoff struct {
	master     *Master
	ledger     *ledger
	stuckAfter time.Duration

	// onRecord means that the ledger may hold a debt, and staleCaches that it lists caches.
	onRecord, staleCaches bool
	// due means that a key has left since the last dropfile that counts.
	due bool
	// dropped is when the dropfile that is out was written, or zero.
	dropped time.Time
	// covered is the revision that will be in force once that one is consumed.
	covered, enforced uint64
}

func newCutoff(ctx context.Context, master *Master, l *ledger, stuckAfter time.Duration) (*cutoff, error) {
	debt, err := l.get(ctx, rotationKey)
	owed := debt != ""
	return &cutoff{master: master, ledger: l, stuckAfter: stuckAfter, onRecord: owed, due: owed, staleCaches: true}, err
}

// owe records that the accepted key of id is about to leave.
func (c *cutoff) owe(w store.Writer, id string) {
	if c.master.cacheDir == "" {
		return
	}
	w.Put(rotationKey, present)
	c.onRecord = true
	// The id becomes part of a path that is removed.
	if keystore.CheckID(id) == nil {
		w.Put(cacheTable+id, present)
		c.staleCaches = true
	}
}

// keyLeft says that a key for which owe was called is gone.
func (c *cutoff) keyLeft() { c.due = true }

func (c *cutoff) waiting() bool { return !c.dropped.IsZero() }

// advance does what is owed, given that the key files reflect the revision
// applied, and returns the revision that is in force on the master.
func (c *cutoff) advance(ctx context.Context, applied uint64) (uint64, error) {
	if c.master.cacheDir == "" {
		return applied, nil
	}
	cacheErr, rotateErr := c.clearCaches(ctx), c.rotate()
	if c.due {
		return c.enforced, errors.Join(rotateErr, cacheErr)
	}
	c.covered = applied
	if !c.waiting() {
		c.enforced = applied
		rotateErr = c.discharge(ctx)
	}
	return c.enforced, errors.Join(rotateErr, cacheErr)
}

func (c *cutoff) discharge(ctx context.Context) error {
	if !c.onRecord {
		return nil
	}
	err := c.ledger.update(ctx, func(w store.Writer) { w.Delete(rotationKey) })
	c.onRecord = err != nil
	return err
}

func (c *cutoff) rotate() error {
	if !c.due && !c.waiting() {
		return nil
	}
	// Masters ignore or discard a dropfile with any other mode, owner or content.
	dropfile := durable.File{Path: filepath.Join(c.master.cacheDir, ".dfn"), Data: []byte(c.master.id), Mode: 0o400, Owner: c.master.cacheOwner}
	_, err := os.Lstat(dropfile.Path)
	exists := err == nil
	if !exists && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if exists && c.waiting() {
		return c.checkStuck(dropfile)
	}
	if c.waiting() {
		c.dropped, c.enforced = time.Time{}, c.covered
	}
	if !c.due {
		return nil
	}
	if err := dropfile.Write(); err != nil {
		return fmt.Errorf("cannot have the Salt master cut off revoked minions: %w; see that --salt-cache-dir is its cachedir", err)
	}
	// If one was there, the master may have rotated before the key left and be
	// about to remove it. So this one proves nothing, and another follows it.
	c.dropped, c.due = time.Now(), exists
	return nil
}

func (c *cutoff) checkStuck(dropfile durable.File) error {
	if time.Since(c.dropped) < c.stuckAfter {
		return nil
	}
	if current, err := dropfile.Current(); err == nil && !current {
		if err := dropfile.Write(); err != nil {
			return err
		}
	}
	return fmt.Errorf("the Salt master has not consumed %s, so revoked minions that are connected still get jobs; see that salt-master runs, "+
		"that this is its cachedir and its user owns it, that its id is %q (or else pass --salt-master-id), and that key_cache is off",
		dropfile.Path, c.master.id)
}

// clearCaches keeps the next key under an id from inheriting its grains and pillar.
func (c *cutoff) clearCaches(ctx context.Context) (failure error) {
	if !c.staleCaches {
		return nil
	}
	// The master's user owns this tree and we may be root, so no link may lead out of it.
	root, err := os.OpenRoot(c.master.cacheDir)
	if err != nil {
		return fmt.Errorf("%w; see that --salt-cache-dir is the master's cachedir", err)
	}
	defer root.Close()
	for after := ""; ; {
		ids, err := c.ledger.page(ctx, cacheTable, after)
		if err != nil {
			return err
		}
		if len(ids) == 0 {
			c.staleCaches = failure != nil
			return failure
		}
		after = ids[len(ids)-1]
		var cleared []string
		for _, id := range ids {
			if err := root.RemoveAll(filepath.Join("minions", id)); err != nil {
				failure = fmt.Errorf("cannot clear the cache of minion %q in %s: %w; remove it by hand", id, c.master.cacheDir, err)
				continue
			}
			cleared = append(cleared, id)
		}
		if err := c.ledger.update(ctx, func(w store.Writer) {
			for _, id := range cleared {
				w.Delete(cacheTable + id)
			}
		}); err != nil {
			return err
		}
	}
}
