package saltmirror

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"

	"github.com/fleetpki/fleetpki/internal/state/store"
)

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
		if err := c.ledger.update(ctx, func(w store.Writer) {
			for _, id := range cleared {
				w.Delete(cacheTable + id)
			}
		}); err != nil {
			return err
		}
	}
}
