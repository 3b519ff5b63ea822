package saltapi

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/require"
)

func TestFrameIsExactWhateverTheTag(t *testing.T) {
	b := start(t, time.Hour)
	r := b.listen(t, "bus")
	b.relay("a\nevent: b", object{"_stamp": "then", "n": json.Number("20260102030405000001")})
	require.Equal(t, `tag: a\nevent: b`+"\n"+`data: {"tag":"a\nevent: b","data":{"_stamp":"then","n":20260102030405000001}}`+"\n\n",
		r.line(t)+r.line(t)+r.line(t))
}

func TestStreamEndsWithoutAnotherEvent(t *testing.T) {
	for name, end := range map[string]func(*bench){
		"logout":             func(b *bench) { b.loggedOut.Store(true); b.recheck() },
		"event after expiry": func(b *bench) { b.loggedOut.Store(true); b.relay("late", nil) },
		"shutdown":           func(b *bench) { b.stop() },
	} {
		t.Run(name, func(t *testing.T) {
			b := start(t, time.Hour)
			r := b.listen(t, "bus")
			end(b)
			rest, err := io.ReadAll(r)
			require.NoError(t, err)
			require.Empty(t, rest)
		})
	}
}

func TestIdleStreamBeatsUntilItsTokenExpires(t *testing.T) {
	b := start(t, 5*time.Millisecond)
	r := b.listen(t, "bus")
	require.Equal(t, ":\n\n", r.line(t)+r.line(t))
	b.loggedOut.Store(true)
	_, err := io.ReadAll(r)
	require.NoError(t, err)
	require.Equal(t, http.StatusUnauthorized, b.request(t, "bus").status)
}

// stuck is a client that takes the first line, and nothing more until it is released.
type stuck struct {
	*httptest.ResponseRecorder
	release chan struct{}
}

func (s stuck) Write(text []byte) (int, error) {
	if s.Flushed {
		<-s.release
	}
	return len(text), nil
}

func (b *bench) serveStuck(t *testing.T, name string, release chan struct{}) {
	go func() {
		_ = b.serveSSE(stuck{httptest.NewRecorder(), release}, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil), b.viewer(name))
	}()
}

func (b *bench) openStreams() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.streams)
}

func (b *bench) awaitStreams(t *testing.T, count int) {
	require.Eventually(t, func() bool { return b.openStreams() == count }, patience, time.Millisecond)
}

func TestSlowReaderIsDroppedAndHoldsUpNobody(t *testing.T) {
	b := start(t, time.Hour)
	release := make(chan struct{})
	b.serveStuck(t, "bus", release)
	quick := b.listen(t, "bus")
	b.awaitStreams(t, 2)
	for i := range 20 {
		b.relay(fmt.Sprint(i), object{"filler": strings.Repeat(" ", 1<<20)})
		require.Equal(t, fmt.Sprintf("tag: %d\n", i), quick.line(t))
		quick.line(t)
		quick.line(t)
	}
	close(release)
	b.awaitStreams(t, 1)
}

func TestStreamsAreCounted(t *testing.T) {
	b := start(t, time.Hour)
	for i := range maxStreams {
		b.serveStuck(t, fmt.Sprint("user", i/maxStreamsPerUser), nil)
		if i+1 == maxStreamsPerUser {
			b.awaitStreams(t, i+1)
			require.Equal(t, http.StatusTooManyRequests, b.request(t, "user0").status)
		}
	}
	b.awaitStreams(t, maxStreams)
	require.Equal(t, http.StatusTooManyRequests, b.request(t, "bus").status)
}

func TestWebSocket(t *testing.T) {
	b := start(t, 5*time.Millisecond)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	dial := func(origin string) (*websocket.Conn, error) {
		options := &websocket.DialOptions{HTTPHeader: http.Header{"Origin": {origin}}}
		conn, _, err := websocket.Dial(ctx, b.url+"/ws?keys", options) //nolint:bodyclose // Dial closes it.
		return conn, err
	}
	_, err := dial("https://other.test")
	require.ErrorContains(t, err, "403")
	conn, err := dial("https://gui.test")
	require.NoError(t, err)
	require.NoError(t, conn.Write(ctx, websocket.MessageText, []byte("websocket client ready")))
	b.relay("hidden", nil)
	b.publish(event{Tag: "salt/key", Data: object{"_stamp": "then"}})
	_, text, err := conn.Read(ctx)
	require.NoError(t, err)
	require.Equal(t, "data: {\"tag\":\"salt/key\",\"data\":{\"_stamp\":\"then\"}}\n\n", string(text))
	b.loggedOut.Store(true)
	_, _, err = conn.Read(ctx)
	require.Equal(t, websocket.StatusGoingAway, websocket.CloseStatus(err))
}
