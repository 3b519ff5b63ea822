package saltwire_test

import (
	"bytes"
	"io"
	"os"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/fleetpki/fleetpki/internal/salt/saltwire"
)

func readBus(stream io.Reader) (rotations []string, events int, err error) {
	for bus := saltwire.NewBus(stream); ; events++ {
		event, err := bus.Next()
		if err != nil {
			return rotations, events, err
		}
		if rotated := event.Rotated; !rotated.IsZero() {
			rotations = append(rotations, rotated.Format(time.RFC3339Nano))
		}
	}
}

// Each capture has a runner's three events, one of which holds rotate_aes_key under another tag, and then a rotation.
func TestTheBusOfRealMasters(t *testing.T) {
	for version, want := range map[string]string{
		"3006": "2026-12-30T08:49:27.443643Z", "3007": "2026-12-30T08:49:50.205366Z", "3008": "2026-12-30T08:50:16.207162Z",
	} {
		capture, err := os.ReadFile("testdata/bus/" + version + ".msgpack")
		require.NoError(t, err)
		rotations, events, err := readBus(iotest.OneByteReader(bytes.NewReader(capture)))
		require.ErrorIs(t, err, io.EOF)
		assert.Equal(t, 4, events, version)
		assert.Equal(t, []string{want}, rotations, version)

		rotations, _, _ = readBus(bytes.NewReader(capture[:len(capture)-1]))
		assert.Empty(t, rotations, "half an event")
	}
}

func TestOnlyARotationIsOne(t *testing.T) {
	for _, tt := range []struct {
		tag  string
		data map[string]any
		want int
	}{
		{"key", map[string]any{"rotate_aes_key": true}, 1},
		{"rotate_cluster_aes_key", map[string]any{"rotate_cluster_aes_key": true}, 1},
		{"key", map[string]any{"rotate_aes_key": false}, 0},
		{"key", map[string]any{"data": map[string]any{"rotate_aes_key": true}}, 0},
		{"salt/key", map[string]any{"rotate_aes_key": true}, 0},
	} {
		data, err := msgpack.Marshal(tt.data)
		require.NoError(t, err)
		message, err := msgpack.Marshal(map[string]any{"head": map[string]any{"a": []any{1, "b", nil}}, "body": append([]byte(tt.tag+"\n\n"), data...)})
		require.NoError(t, err)
		rotations, events, _ := readBus(bytes.NewReader(bytes.Repeat(message, 2)))
		assert.Equal(t, 2, events)
		assert.Len(t, rotations, 2*tt.want, "%s %v", tt.tag, tt.data)
	}
}

func TestEventsTellWhatWasDoneToAKey(t *testing.T) {
	for _, tt := range []struct {
		tag, act string
		want     saltwire.Event
	}{
		{"salt/key", "accept", saltwire.Event{Accepted: "web1", Act: "accept"}},
		{"salt/key", "accepted", saltwire.Event{Accepted: "web1", Act: "accept"}},
		{"salt/key", "delete", saltwire.Event{Removed: "web1", Act: "delete"}},
		{"salt/key", "reject", saltwire.Event{Removed: "web1", Act: "reject"}},
		{"salt/key", "rejected", saltwire.Event{Removed: "web1", Act: "reject"}},
		{"salt/key", "pend", saltwire.Event{}},
		{"salt/auth", "reject", saltwire.Event{}},
		{"salt/auth", "accept", saltwire.Event{Minions: []string{"web1"}, Accepted: "web1"}},
		{"salt/cloud/vm1/destroyed", "", saltwire.Event{Destroyed: "vm1"}},
		{"salt/cloud/vm1/created", "", saltwire.Event{}},
	} {
		data, err := msgpack.Marshal(map[string]any{"result": true, "act": tt.act, "id": "web1"})
		require.NoError(t, err)
		message, err := msgpack.Marshal(map[string]any{"body": append([]byte(tt.tag+"\n\n"), data...)})
		require.NoError(t, err)
		event, err := saltwire.NewBus(bytes.NewReader(message)).Next()
		require.NoError(t, err)
		assert.Equal(t, tt.want, event, "%s %s", tt.tag, tt.act)
	}
}

func TestAHugeEventIsNotHeldInMemory(t *testing.T) {
	const size = 64 << 20
	stream := io.MultiReader(strings.NewReader("\x81\xa4body\xc6\x04\x00\x00\x00"), bytes.NewReader(make([]byte, size)), strings.NewReader("HTTP/1.1"))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, events, err := readBus(stream)
	runtime.ReadMemStats(&after)
	assert.Equal(t, 1, events)
	require.ErrorContains(t, err, "not a Salt event")
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(size/2))
}
