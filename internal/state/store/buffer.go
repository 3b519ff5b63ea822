package store

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
	"strings"
)

// Buffer is a Writer that holds its writes back, and reads them over what a Reader has.
type Buffer struct {
	under  Reader
	keys   []string          // sorted
	added  []string          // not yet among keys
	values map[string][]byte // nil for a deletion
	quotes map[string]quote  // by key
	err    error
}

type quote struct {
	logKey string
	offset int
}

// NewBuffer returns an empty buffer over a Reader.
func NewBuffer(under Reader) *Buffer { return &Buffer{under: under, values: map[string][]byte{}} }

// Err reports a write that no Backend could hold.
func (b *Buffer) Err() error { return b.err }

// Writes yields what was written, in the order of the keys. A deletion has a nil value.
func (b *Buffer) Writes() iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		for _, key := range b.sortedKeys() {
			if !yield(key, b.values[key]) {
				return
			}
		}
	}
}

// Get implements Reader.
func (b *Buffer) Get(key string) []byte {
	if value, written := b.values[key]; written {
		return value
	}
	return b.under.Get(key)
}

// Scan implements Reader.
func (b *Buffer) Scan(prefix, after string) iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		own := b.keysUnder(prefix, after)
		yieldOwn := func() bool {
			key := own[0]
			own = own[1:]
			return b.values[key] == nil || yield(key, b.values[key])
		}
		for key, value := range b.under.Scan(prefix, after) {
			for len(own) > 0 && own[0] <= key {
				if !yieldOwn() {
					return
				}
			}
			if _, written := b.values[key]; !written && !yield(key, value) {
				return
			}
		}
		for len(own) > 0 {
			if !yieldOwn() {
				return
			}
		}
	}
}

func (b *Buffer) keysUnder(prefix, after string) []string {
	keys := b.sortedKeys()
	start, _ := slices.BinarySearch(keys, max(prefix, after+"\x00"))
	end := start
	for end < len(keys) && strings.HasPrefix(keys[end], prefix) {
		end++
	}
	return slices.Clone(keys[start:end])
}

// sortedKeys sorts only when asked, so that a bulk write without scans moves no keys about.
func (b *Buffer) sortedKeys() []string {
	slices.Sort(b.added)
	// The two runs are merged from their ends, so that each key moves once.
	old := len(b.keys)
	b.keys = append(b.keys, b.added...)
	for n := len(b.added); n > 0; n-- {
		i, _ := slices.BinarySearch(b.keys[:old], b.added[n-1])
		copy(b.keys[i+n:], b.keys[i:old])
		b.keys[i+n-1], old = b.added[n-1], i
	}
	b.added = b.added[:0]
	return b.keys
}

// Put implements Writer.
func (b *Buffer) Put(key string, value []byte) {
	if key == "" || len(key) > MaxKeySize || len(value) == 0 {
		b.err = fmt.Errorf("the store cannot hold a value of %d bytes under the key %.64q, of %d bytes", len(value), key, len(key))
		return
	}
	b.set(key, value)
}

// Delete implements Writer.
func (b *Buffer) Delete(key string) {
	if b.Get(key) != nil {
		b.set(key, nil)
	}
}

func (b *Buffer) set(key string, value []byte) {
	before := len(b.values)
	if b.values[key] = value; len(b.values) > before {
		b.added = append(b.added, key)
	}
	delete(b.quotes, key)
}

// Quote implements Quoter.
func (b *Buffer) Quote(key, logKey string, offset int) {
	if b.quotes == nil {
		b.quotes = map[string]quote{}
	}
	b.quotes[key] = quote{logKey, offset}
}

// allOrNothing passes fn's writes on only if it succeeds, so that one failed
// update does not spoil the others in its group.
func allOrNothing(w Writer, fn func(Writer) error) error {
	buffer := NewBuffer(w)
	err := fn(buffer)
	if err = cmp.Or(buffer.err, err); err != nil {
		return err
	}
	for key, value := range buffer.Writes() {
		if value == nil {
			w.Delete(key)
		} else {
			w.Put(key, value)
		}
	}
	if quoter, ok := w.(Quoter); ok {
		for key, q := range buffer.quotes {
			quoter.Quote(key, q.logKey, q.offset)
		}
	}
	return nil
}
