package bolt

import (
	"errors"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// A value over maxInline bytes has a bucket to itself, under its key. bbolt keeps
// two keys or more in a leaf and writes a leaf whole, so a long CRL would else be
// written again with each change to the counter beside it.
const maxInline = 8 << 10

var largeKey = []byte("value")

// valueOf completes what a cursor found, which is nil for a bucket.
func valueOf(parent *bbolt.Bucket, key, found []byte) []byte {
	if found != nil {
		return found
	}
	if own := parent.Bucket(key); own != nil {
		return own.Get(largeKey)
	}
	return nil
}

func put(parent *bbolt.Bucket, key, value []byte) error {
	if len(value) <= maxInline {
		if err := parent.Put(key, value); !errors.Is(err, bolterrors.ErrIncompatibleValue) {
			return err
		}
		return errors.Join(parent.DeleteBucket(key), parent.Put(key, value))
	}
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
