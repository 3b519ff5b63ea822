package bolt

import (
	"bytes"
	"encoding/binary"
	"fmt"

	bbolt "go.etcd.io/bbolt"
)

// The log is most of a store, and a B-tree holds it badly: two entries fill a page by two
// thirds, and most records are a second copy of a part of one. So the entries are appended
// to one stream of bytes, the tape, and the key of an entry holds only a reference to its
// span there. So does the key of a record that quotes the log. Nothing leaves the tape.

// chunkSize is how much of the tape one value holds. Two such values, with their keys and
// headers, fill a page of 4,096 bytes exactly.
const chunkSize = 2016

// tapeName is the bucket of the chunks, by their numbers. Its sequence is the tape's length.
var tapeName = []byte("tape")

// referenceMark begins a reference, which goes on with an offset and a length.
const (
	referenceMark = "\xfftape\x00\xfe\x01"
	referenceSize = len(referenceMark) + 8 + 4
)

// span is a part of the tape.
type span struct{ offset, length uint64 }

func (s span) reference() []byte {
	value := append(make([]byte, 0, referenceSize), referenceMark...)
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(value, s.offset), uint32(s.length)) //nolint:gosec // bbolt's values are below 2 GiB.
}

func asReference(value []byte) (span, bool) {
	if len(value) != referenceSize || !bytes.HasPrefix(value, []byte(referenceMark)) {
		return span{}, false
	}
	value = value[len(referenceMark):]
	return span{binary.BigEndian.Uint64(value), uint64(binary.BigEndian.Uint32(value[8:]))}, true
}

func chunkKey(offset uint64) []byte { return binary.BigEndian.AppendUint64(nil, offset/chunkSize) }

func appendToTape(tx *bbolt.Tx, data []byte) (span, error) {
	tape, err := tx.CreateBucketIfNotExists(tapeName)
	if err != nil {
		return span{}, err
	}
	tape.FillPercent = 1
	s := span{tape.Sequence(), uint64(len(data))}
	for end := s.offset; len(data) > 0; {
		key, used := chunkKey(end), end%chunkSize
		n := min(uint64(len(data)), chunkSize-used)
		chunk := data[:n]
		if used > 0 {
			begun := tape.Get(key)
			if uint64(len(begun)) != used {
				return span{}, fmt.Errorf("%w: the end of the log is cut short", ErrDamaged)
			}
			chunk = append(append(make([]byte, 0, used+n), begun...), chunk...)
		}
		if err := tape.Put(key, chunk); err != nil {
			return span{}, err
		}
		data, end = data[n:], end+n
	}
	return s, tape.SetSequence(s.offset + s.length)
}

// readTape copies only a span that lies in more than one chunk.
func readTape(tape *bbolt.Cursor, s span) ([]byte, error) {
	if s.offset+s.length > tape.Bucket().Sequence() {
		return nil, errLostTape
	}
	var joined []byte
	key, chunk := tape.Seek(chunkKey(s.offset))
	for at, end := s.offset, s.offset+s.length; ; key, chunk = tape.Next() {
		from := at % chunkSize
		to := min(from+end-at, chunkSize)
		if len(key) != 8 || binary.BigEndian.Uint64(key) != at/chunkSize || uint64(len(chunk)) < to {
			return nil, errLostTape
		}
		if joined == nil {
			if to-from == s.length {
				return chunk[from:to:to], nil
			}
			joined = make([]byte, 0, s.length)
		}
		if joined, at = append(joined, chunk[from:to]...), at+to-from; at == end {
			return joined, nil
		}
	}
}

var errLostTape = fmt.Errorf("%w: a record refers to a part of the log that is missing", ErrDamaged)
