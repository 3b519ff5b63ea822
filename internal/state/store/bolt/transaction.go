package bolt

import (
	"bytes"
	"cmp"
	"errors"
	"iter"

	bbolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/fleetpki/fleetpki/internal/state/store"
)

type transaction struct {
	bucket *bbolt.Bucket // nil in a file that was never written
	// lookups and tape are kept from one read to the next, since a new cursor allocates.
	lookups, tape *bbolt.Cursor
	written       bool
	err           error
}

func (t *transaction) Get(key string) []byte {
	if k, v := t.find(key); k != nil {
		return t.valueOf(k, v)
	}
	return nil
}

// find returns what the bucket has for a key, or a nil key.
func (t *transaction) find(key string) (k, v []byte) {
	if t.bucket == nil {
		return nil, nil
	}
	if t.lookups == nil {
		t.lookups = t.bucket.Cursor()
	}
	if k, v = t.lookups.Seek([]byte(key)); string(k) != key {
		return nil, nil
	}
	return k, v
}

func (t *transaction) Scan(prefix, after string) iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		if t.bucket == nil {
			return
		}
		cursor, start := t.bucket.Cursor(), []byte(prefix)
		for k, v := cursor.Seek([]byte(max(prefix, after))); k != nil && bytes.HasPrefix(k, start); k, v = cursor.Next() {
			if key := string(k); key != after && !yield(key, t.valueOf(k, v)) {
				return
			}
		}
	}
}

// valueOf completes what a cursor found: a value, a reference to the tape, or nil for a bucket.
func (t *transaction) valueOf(key, found []byte) []byte {
	if found == nil {
		if own := t.bucket.Bucket(key); own != nil {
			return own.Get(largeKey)
		}
		return nil
	}
	s, ok := asReference(found)
	if !ok {
		return found
	}
	if t.tape == nil {
		tape := t.bucket.Tx().Bucket(tapeName)
		if tape == nil {
			t.err = cmp.Or(t.err, errLostTape)
			return nil
		}
		t.tape = tape.Cursor()
	}
	value, err := readTape(t.tape, s)
	t.err = cmp.Or(t.err, err)
	return value
}

func (t *transaction) Put(key string, value []byte) {
	switch _, likeReference := asReference(value); {
	case store.IsLogKey(key):
		s, err := appendToTape(t.bucket.Tx(), value)
		t.note(cmp.Or(err, putInline(t.bucket, []byte(key), s.reference())))
	case len(value) > maxInline || likeReference:
		t.note(putApart(t.bucket, []byte(key), value))
	default:
		t.note(putInline(t.bucket, []byte(key), value))
	}
}

// Quote implements store.Quoter.
func (t *transaction) Quote(key, logKey string, offset int) {
	_, found := t.find(logKey)
	entry, onTape := asReference(found)
	quoted := span{entry.offset + uint64(offset), uint64(len(t.Get(key)))} //nolint:gosec // An offset is not negative.
	if onTape && quoted.length > 0 {
		t.note(putInline(t.bucket, []byte(key), quoted.reference()))
	}
}

func (t *transaction) Delete(key string) { t.note(remove(t.bucket, []byte(key))) }

func (t *transaction) note(err error) { t.written, t.err = true, cmp.Or(t.err, err) }

// A value over maxInline bytes has a bucket to itself, under its key. bbolt keeps
// two keys or more in a leaf and writes a leaf whole, so a long CRL would else be
// written again with each change to the counter beside it.
const maxInline = 8 << 10

var largeKey = []byte("value")

func putInline(parent *bbolt.Bucket, key, value []byte) error {
	if err := parent.Put(key, value); !errors.Is(err, bolterrors.ErrIncompatibleValue) {
		return err
	}
	return errors.Join(parent.DeleteBucket(key), parent.Put(key, value))
}

func putApart(parent *bbolt.Bucket, key, value []byte) error {
	if err := remove(parent, key); err != nil {
		return err
	}
	own, err := parent.CreateBucket(key)
	if err != nil {
		return err
	}
	return own.Put(largeKey, value)
}

func remove(parent *bbolt.Bucket, key []byte) error {
	if err := parent.Delete(key); !errors.Is(err, bolterrors.ErrIncompatibleValue) {
		return err
	}
	return parent.DeleteBucket(key)
}
