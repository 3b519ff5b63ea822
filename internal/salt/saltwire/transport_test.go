package saltwire

import (
	"context"
	"io"
	"net"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	fake "github.com/fleetpki/fleetpki/test/support/saltwiretest"
)

// patience is for exchanges that are not meant to time out.
const patience = time.Minute

func TestPeersThatAreNoMaster(t *testing.T) {
	greeting := "\xff\x00\x00\x00\x00\x00\x00\x00\x00\x7f\x03\x00NULL" + strings.Repeat("\x00", 48)
	ready := func(socketType string) string {
		return greeting + "\x04\x19\x05READY\x0bSocket-Type\x00\x00\x00\x03" + socketType
	}
	tests := []struct {
		name, sends string
		err         error
	}{
		{"web server", strings.Repeat("HTTP/1.1 400 Bad Request\r\n", 4), errHandshake},
		{"publish port", ready("PUB"), errHandshake},
		{"unknown socket type", ready("XYZ"), errHandshake},
		{"truncated metadata", greeting + "\x04\x08\x05READY\x01a", errHandshake},
		{"huge handshake", greeting + "\x06\x00\x00\x01\x00\x00\x00\x00\x00", errTooLarge},
		{"largest frame", ready("REP") + "\x02" + strings.Repeat("\xff", 8), errTooLarge},
		{"endless empty frames", ready("REP") + strings.Repeat("\x01\x00", maxReceived), errTooLarge},
		{"no delimiter", ready("REP") + "\x00\x01\x80", errMalformed},
		{"heartbeat, then a notice", ready("REP") + "\x04\x07\x04PING\x00\x00\x01\x00\x00\x03\xa2no", errDeclined},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			address := fake.Listen(t, func(conn net.Conn) {
				_, _ = io.WriteString(conn, tt.sends)
				_, _ = io.Copy(io.Discard, conn)
			})
			_, err := Probe(t.Context(), Master{Address: address, Timeout: patience})
			require.ErrorIs(t, err, tt.err)
		})
	}
}

func TestStoppedMaster(t *testing.T) {
	_, err := Probe(t.Context(), Master{Address: "127.0.0.1:0"}) // Nothing can listen there.
	require.ErrorIs(t, err, ErrUnreachable)
}

// shortWait is waited out, and must leave a busy machine the time to get as far as the silence.
const shortWait = 4 * time.Second

func TestSilenceBeforeTheHandshakeTimesOut(t *testing.T) {
	t.Parallel()
	address := fake.Listen(t, func(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) })
	_, err := Probe(t.Context(), Master{Address: address, Timeout: shortWait})
	require.ErrorIs(t, err, errHandshake)
	require.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestSilenceTimesOutWithoutARetry(t *testing.T) {
	t.Parallel()
	m := fake.Start(t, fake.Config{Key: privateKey(t, "master-3006"), Silent: true})
	_, err := Probe(t.Context(), Master{Address: m.Address, Timeout: shortWait})
	require.ErrorIs(t, err, ErrNoReply)
	assert.Len(t, m.Requests(), 1)
	requireNothingLeft(t, m)
}

func TestCancellingEndsTheWait(t *testing.T) {
	m := fake.Start(t, fake.Config{Key: privateKey(t, "master-3006"), Silent: true})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	done := make(chan error)
	go func() {
		_, err := Probe(ctx, Master{Address: m.Address, Timeout: time.Hour})
		done <- err
	}()
	require.Eventually(t, func() bool { return m.Open() == 1 }, patience, time.Millisecond)
	cancel()
	require.Equal(t, context.Canceled, <-done)
	requireNothingLeft(t, m)
}

func TestSuccessLeavesNothingBehind(t *testing.T) {
	m := fake.Start(t, fake.Config{Key: privateKey(t, "master-3006")})
	_, err := Probe(t.Context(), Master{Address: m.Address, Timeout: patience})
	require.NoError(t, err)
	requireNothingLeft(t, m)
}

func requireNothingLeft(t *testing.T, m *fake.Master) {
	t.Helper()
	stacks := make([]byte, 1<<20)
	require.Eventually(t, func() bool {
		running := string(stacks[:runtime.Stack(stacks, true)])
		return m.Open() == 0 && !strings.Contains(running, "zmq4") && !strings.Contains(running, "saltwire.exchange")
	}, patience, time.Millisecond, "a socket or goroutine outlived the call")
}
