package store

import (
	"cmp"
	"fmt"
	"slices"
)

// undoOnError runs fn and takes its writes back if it fails, so that one failed
// update does not spoil the others in its group.
func undoOnError(w Writer, fn func(Writer) error) error {
	journal := &undoWriter{Writer: w}
	err := fn(journal)
	err = cmp.Or(journal.err, err)
	if err != nil {
		for _, old := range slices.Backward(journal.overwritten) {
			if old.value == nil {
				w.Delete(old.key)
			} else {
				w.Put(old.key, old.value)
			}
		}
	}
	return err
}

type undoWriter struct {
	Writer
	overwritten []pair
	err         error
}

type pair struct {
	key   string
	value []byte
}

func (u *undoWriter) Put(key string, value []byte) {
	// Left to the backend, this would fail the whole group.
	if key == "" || len(key) > MaxKeySize || len(value) == 0 {
		u.err = fmt.Errorf("the store cannot hold a value of %d bytes under the key %.64q, of %d bytes", len(value), key, len(key))
		return
	}
	u.overwritten = append(u.overwritten, pair{key, u.Get(key)})
	u.Writer.Put(key, value)
}

func (u *undoWriter) Delete(key string) {
	if old := u.Get(key); old != nil {
		u.overwritten = append(u.overwritten, pair{key, old})
		u.Writer.Delete(key)
	}
}
