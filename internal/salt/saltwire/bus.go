package saltwire

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"time"

	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"
)

// maxRotationSize is well above the size of the event that tells of a new
// session key. Larger ones, such as jobs' returns, are passed over unread.
const maxRotationSize = 512

// rotationFlags maps the tag of each such event to the key that is true in its
// data. The second is a cluster's.
var rotationFlags = map[string]string{"key": "rotate_aes_key", "rotate_cluster_aes_key": "rotate_cluster_aes_key"}

// ErrNoEvent means that something other than a Salt master listens there.
var ErrNoEvent = errors.New("what it sends is not a Salt event")

// Bus reads a master's event bus, in bounded memory. Each message is a msgpack
// map whose body is the tag, two newlines and a msgpack map of the data.
type Bus struct {
	stream  *bufio.Reader
	decoder *msgpack.Decoder
}

// NewBus reads from a connection to master_event_pub.ipc.
func NewBus(conn io.Reader) *Bus {
	// The decoder has no buffer of its own on a bufio.Reader, so reads can alternate between the two.
	stream := bufio.NewReader(conn)
	return &Bus{stream, msgpack.NewDecoder(stream)}
}

// Next waits for one event. If it says that the master has changed its session
// key, rotated is when, and otherwise zero.
func (b *Bus) Next() (rotated time.Time, err error) {
	if _, err := b.decoder.PeekCode(); err != nil {
		return rotated, err
	}
	fields, err := b.decoder.DecodeMapLen()
	if err != nil {
		return rotated, ErrNoEvent
	}
	for range fields {
		name, err := b.small()
		if err != nil {
			return time.Time{}, err
		}
		value, err := b.small()
		if err != nil {
			return time.Time{}, err
		}
		if string(name) == "body" {
			rotated = rotationIn(value)
		}
	}
	return rotated, nil
}

// small passes over one value, and returns it if it is a short string.
func (b *Bus) small() ([]byte, error) {
	values, size, err := readHeader(b.decoder)
	if err == nil && size > 0 && size <= maxRotationSize {
		text := make([]byte, size)
		_, err = io.ReadFull(b.stream, text)
		return text, err
	}
	for due := values; err == nil; due += values - 1 {
		if _, err = b.stream.Discard(size); err != nil || due <= 0 {
			break
		}
		values, size, err = readHeader(b.decoder)
	}
	return nil, err
}

func rotationIn(body []byte) time.Time {
	tag, packed, _ := bytes.Cut(body, []byte("\n\n"))
	flag, known := rotationFlags[string(tag)]
	var data map[string]any
	if !known || !isWhole(packed) || msgpack.Unmarshal(packed, &data) != nil || data[flag] != true {
		return time.Time{}
	}
	// The event may have waited in a queue, so its own time counts. That is UTC, with no zone.
	stamp, _ := data["_stamp"].(string)
	if fired, err := time.Parse("2006-01-02T15:04:05", stamp); err == nil && fired.Before(time.Now()) {
		return fired
	}
	return time.Now()
}

// isWhole reports whether the first msgpack value of data has all the bytes that
// it announces. The decoder would allocate them, up to 4 GiB, before finding out.
func isWhole(data []byte) bool {
	rest := bytes.NewReader(data)
	decoder := msgpack.NewDecoder(rest)
	for due := 1; due > 0; due-- {
		values, size, err := readHeader(decoder)
		if due += values; err != nil || values < 0 || size < 0 || size > rest.Len() || due-1 > rest.Len() {
			return false
		}
		if _, err := rest.Seek(int64(size), io.SeekCurrent); err != nil {
			return false
		}
	}
	return true
}

// readHeader returns how many values and how many bytes follow as part of the next value.
func readHeader(decoder *msgpack.Decoder) (values, size int, err error) {
	code, err := decoder.PeekCode()
	switch {
	case err != nil:
	case msgpcode.IsFixedMap(code), code == msgpcode.Map16, code == msgpcode.Map32:
		values, err = decoder.DecodeMapLen()
		values *= 2
	case msgpcode.IsFixedArray(code), code == msgpcode.Array16, code == msgpcode.Array32:
		values, err = decoder.DecodeArrayLen()
	case msgpcode.IsString(code), msgpcode.IsBin(code):
		size, err = decoder.DecodeBytesLen()
	case msgpcode.IsExt(code):
		_, size, err = decoder.DecodeExtHeader()
	default:
		err = decoder.Skip()
	}
	return values, size, err
}
