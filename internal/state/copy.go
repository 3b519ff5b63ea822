package state

import (
	"context"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

const (
	// maxHeldBack is how many entries of the index of certificates wait in memory, at about 130 bytes each.
	maxHeldBack = 200_000
	// heldBackStep is how many of those one transaction writes, since it holds every page that it touches.
	heldBackStep = 5_000
)

// Copy fills a new replica from the pages of a snapshot.
//
// Certificates arrive in the order of their serials, and their index is in that of names. Written as
// they come, each entry would cost the file a page of its own. So they are held back, and written in order.
type Copy struct {
	DB       *DB
	heldBack []string
}

// Load writes one page.
func (c *Copy) Load(ctx context.Context, records []*pb.Record) error {
	err := c.DB.update(ctx, func(tx *Tx) error {
		tx.w = holdingBack{tx.w, c}
		for _, record := range records {
			tx.apply(record)
		}
		return nil
	})
	if err != nil || len(c.heldBack) < maxHeldBack {
		return err
	}
	return c.flush(ctx)
}

// Finish comes after the last page, and sets the position from which the replica will [DB.Follow].
func (c *Copy) Finish(ctx context.Context, p store.Position) error {
	if err := c.flush(ctx); err != nil {
		return err
	}
	return c.DB.update(ctx, func(tx *Tx) error {
		store.SetHead(tx.w, p)
		return nil
	})
}

func (c *Copy) flush(ctx context.Context) error {
	slices.Sort(c.heldBack)
	for keys := range slices.Chunk(c.heldBack, heldBackStep) {
		if err := c.DB.update(ctx, func(tx *Tx) error {
			for _, key := range keys {
				tx.w.Put(key, present)
			}
			return nil
		}); err != nil {
			return err
		}
	}
	c.heldBack = nil
	return nil
}

type holdingBack struct {
	store.Writer
	copy *Copy
}

func (h holdingBack) Put(key string, value []byte) {
	if strings.HasPrefix(key, issuedPrefix) {
		h.copy.heldBack = append(h.copy.heldBack, key)
	} else {
		h.Writer.Put(key, value)
	}
}
