package store

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"iter"
	"slices"
	"strings"
)

const (
	// HeadKey is written with every entry of the log.
	HeadKey   = "meta/head"
	logPrefix = "log/"
)

// Position is a point in the log. The zero Position comes before the first entry.
type Position struct {
	Revision uint64
	Hash     []byte
}

// Equal reports whether p and other are the same point of the same history.
func (p Position) Equal(other Position) bool {
	return p.Revision == other.Revision && bytes.Equal(p.Hash, other.Hash)
}

// Next returns the position of an entry with this payload that follows p.
func (p Position) Next(payload []byte) Position {
	h := sha256.New()
	h.Write(p.Hash)
	h.Write(binary.BigEndian.AppendUint64(nil, p.Revision+1))
	h.Write(payload)
	return Position{p.Revision + 1, h.Sum(nil)}
}

// Entry is one link of the log. Its slices are valid until the transaction ends.
type Entry struct {
	Position
	Payload []byte
}

// Head returns the position of the last entry.
func Head(r Reader) Position {
	value := r.Get(HeadKey)
	if len(value) < 8 {
		return Position{}
	}
	return Position{binary.BigEndian.Uint64(value), slices.Clone(value[8:])}
}

// SetHead moves the head without storing an entry. A replica keeps its place so.
func SetHead(w Writer, head Position) {
	w.Put(HeadKey, append(binary.BigEndian.AppendUint64(nil, head.Revision), head.Hash...))
}

// Append adds an entry to the log and returns its position.
func Append(w Writer, payload []byte) Position {
	head := Head(w).Next(payload)
	w.Put(LogKey(head.Revision), slices.Concat(head.Hash, payload))
	SetHead(w, head)
	return head
}

// EntryAt returns the entry with this revision, if there is one.
func EntryAt(r Reader, revision uint64) (Entry, bool) {
	return entryOf(revision, r.Get(LogKey(revision)))
}

func entryOf(revision uint64, value []byte) (Entry, bool) {
	if len(value) < sha256.Size {
		return Entry{}, false
	}
	return Entry{Position{revision, value[:sha256.Size]}, value[sha256.Size:]}, true
}

// Entries yields the entries after a revision, up to the head or the first gap.
func Entries(r Reader, after uint64) iter.Seq[Entry] {
	return func(yield func(Entry) bool) {
		revision := after
		for key, value := range r.Scan(logPrefix, LogKey(after)) {
			revision++
			if entry, ok := entryOf(revision, value); !ok || key != LogKey(revision) || !yield(entry) {
				return
			}
		}
	}
}

// LogKey is where the entry with a revision is kept.
func LogKey(revision uint64) string { return fmt.Sprintf("%s%016x", logPrefix, revision) }

// IsLogKey reports whether a key is that of an entry.
func IsLogKey(key string) bool { return strings.HasPrefix(key, logPrefix) }

// QuoteLog tells a Quoter that the value under key is also in the payload of an entry, from offset on.
func QuoteLog(w Writer, key string, revision uint64, offset int) {
	if quoter, ok := w.(Quoter); ok {
		quoter.Quote(key, LogKey(revision), sha256.Size+offset)
	}
}
