package store

import "slices"

// undoOnError runs fn and takes its writes back if it fails, so that one failed
// update does not spoil the others in its group.
func undoOnError(w Writer, fn func(Writer) error) error {
	journal := &undoWriter{Writer: w}
	err := fn(journal)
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
}

type pair struct {
	key   string
	value []byte
}

func (u *undoWriter) Put(key string, value []byte) {
	u.overwritten = append(u.overwritten, pair{key, u.Get(key)})
	u.Writer.Put(key, value)
}

func (u *undoWriter) Delete(key string) {
	if old := u.Get(key); old != nil {
		u.overwritten = append(u.overwritten, pair{key, old})
		u.Writer.Delete(key)
	}
}
