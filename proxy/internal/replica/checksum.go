package replica

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"

	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
)

const checksumKey = "meta/checksum"

// checksum is the XOR of a hash of each entry, so that a write updates it without
// reading the others. It shows accidents, not attacks.
type checksum [sha256.Size]byte

// toggle adds an entry, or takes it out again. A nil value is no entry.
func (c *checksum) toggle(key string, value []byte) {
	if value == nil {
		return
	}
	h := sha256.New()
	fmt.Fprintf(h, "%d %s", len(key), key)
	h.Write(value)
	subtle.XORBytes(c[:], c[:], h.Sum(nil))
}

func storedChecksum(r store.Reader) (sum checksum) {
	copy(sum[:], r.Get(checksumKey))
	return sum
}

// checksummed keeps a checksum of all that a backend holds. bbolt has none, and a
// record with a flipped bit mostly still decodes: it would be served for good.
type checksummed struct{ store.Backend }

// withChecksum takes over backend, which it closes unless it matches its checksum.
func withChecksum(ctx context.Context, backend store.Backend) (store.Backend, error) {
	if err := backend.View(ctx, verifyChecksum); err != nil {
		return nil, errors.Join(err, backend.Close())
	}
	return checksummed{backend}, nil
}

func verifyChecksum(r store.Reader) error {
	var sum checksum
	previous := ""
	for key, value := range r.Scan("", "") {
		// A scan does not read the keys of the inner pages, which lookups rely on.
		if key <= previous || !bytes.Equal(r.Get(key), value) {
			return fmt.Errorf("%w: its keys are out of order", bolt.ErrDamaged)
		}
		if previous = key; key != checksumKey {
			sum.toggle(key, value)
		}
	}
	if sum != storedChecksum(r) {
		return fmt.Errorf("%w: it does not match its checksum", bolt.ErrDamaged)
	}
	return nil
}

func (c checksummed) Update(ctx context.Context, fn func(store.Writer) error) error {
	return c.Backend.Update(ctx, func(w store.Writer) error {
		before := storedChecksum(w)
		summing := &summingWriter{w, before}
		err := fn(summing)
		if err == nil && summing.sum != before {
			w.Put(checksumKey, summing.sum[:])
		}
		return err
	})
}

type summingWriter struct {
	store.Writer
	sum checksum
}

func (w *summingWriter) Put(key string, value []byte) {
	w.sum.toggle(key, w.Get(key))
	w.sum.toggle(key, value)
	w.Writer.Put(key, value)
}

func (w *summingWriter) Delete(key string) {
	w.sum.toggle(key, w.Get(key))
	w.Writer.Delete(key)
}
