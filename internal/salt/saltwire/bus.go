package saltwire

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"strings"
	"time"

	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"
)

// headSize is well above the size of any tag with a minion's id, and of the event that tells
// of a new session key. The rest of a larger event, such as a highstate's return, is passed over unread.
const headSize = 512

const authTag, keyTag, presenceTag = "salt/auth", "salt/key", "salt/presence/present"

// maxWholeSize has the tags of the events that are read beyond that.
var maxWholeSize = map[string]int{authTag: 32 << 10, keyTag: 1 << 10, presenceTag: 16 << 20}

var tagEnd = []byte("\n\n")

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

// Event is what one event tells. Most tell nothing.
type Event struct {
	// Rotated is when the master changed its session key.
	Rotated time.Time
	// Minions have signed in, returned a job or are present. Key is the text of the key that signed in.
	Minions []string
	Key     string
	// Listed means that they are all that the master finds present.
	Listed bool
	// SigningKey is the identity of the key whose [SigningState] they have returned, and HoldsSigningKey its result.
	SigningKey      string
	HoldsSigningKey bool
	// Accepted is an id whose key the master or salt-key has accepted, and Removed one whose key salt-key has
	// deleted or rejected. Destroyed names a machine whose key salt-cloud is about to remove.
	Accepted, Removed, Destroyed string
	// Act is set for salt/key, and is "accept", "reject" or "delete".
	Act string
}

// Next waits for one event.
func (b *Bus) Next() (event Event, err error) {
	if _, err := b.decoder.PeekCode(); err != nil {
		return event, err
	}
	fields, err := b.decoder.DecodeMapLen()
	if err != nil {
		return event, ErrNoEvent
	}
	for range fields {
		name, err := b.value()
		if err != nil {
			return Event{}, err
		}
		value, err := b.value()
		if err != nil {
			return Event{}, err
		}
		if string(name) == "body" {
			event = minionsIn(value)
			event.Rotated = rotationIn(value)
		}
	}
	return event, nil
}

// value passes over one value. If that is a string, it returns as much of it as is worth reading.
func (b *Bus) value() (text []byte, err error) {
	values, size, err := readHeader(b.decoder)
	if err == nil && size > 0 {
		var start []byte
		if start, err = b.stream.Peek(min(size, headSize)); err == nil {
			wanted := len(start)
			if tag, _, _ := bytes.Cut(start, tagEnd); size <= maxWholeSize[string(tag)] || size <= maxReturnSize && bytes.Contains(tag, []byte("/ret/")) {
				wanted = size
			}
			text, size = make([]byte, wanted), size-wanted
			_, err = io.ReadFull(b.stream, text)
		}
	}
	for due := values; err == nil; due += values - 1 {
		if _, err = b.stream.Discard(size); err != nil || due <= 0 {
			break
		}
		values, size, err = readHeader(b.decoder)
	}
	return text, err
}

// minionsIn goes by the tag of a return, since the master writes the id there, and its data can be huge.
func minionsIn(body []byte) Event {
	tag, packed, whole := bytes.Cut(body, tagEnd)
	var data struct {
		Result  bool      `msgpack:"result"`
		Act     string    `msgpack:"act"`
		ID      string    `msgpack:"id"`
		Pub     string    `msgpack:"pub"`
		Present *[]string `msgpack:"present"`
	}
	switch parts := strings.Split(string(tag), "/"); {
	case whole && len(parts) == 5 && parts[0] == "salt" && parts[1] == "job" && parts[3] == "ret":
		key, holds := signingKeyIn(packed)
		return Event{Minions: parts[4:], SigningKey: key, HoldsSigningKey: holds}
	case whole && len(parts) == 4 && parts[0] == "salt" && parts[1] == "cloud" && parts[3] == "destroyed":
		return Event{Destroyed: parts[2]}
	case maxWholeSize[string(tag)] == 0 || !isWhole(packed) || msgpack.Unmarshal(packed, &data) != nil:
	case string(tag) == authTag && data.Result && data.Act == "accept":
		return Event{Minions: []string{data.ID}, Key: data.Pub, Accepted: data.ID}
	// Salt 3008 says accepted and rejected.
	case string(tag) == keyTag && strings.HasPrefix(data.Act, "accept"):
		return Event{Accepted: data.ID, Act: "accept"}
	case string(tag) == keyTag && (data.Act == "delete" || strings.HasPrefix(data.Act, "reject")):
		return Event{Removed: data.ID, Act: strings.TrimSuffix(data.Act, "ed")}
	case string(tag) == presenceTag && data.Present != nil:
		return Event{Minions: *data.Present, Listed: true}
	}
	return Event{}
}

func rotationIn(body []byte) time.Time {
	tag, packed, _ := bytes.Cut(body, tagEnd)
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
