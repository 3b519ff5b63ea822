package puppetapi_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/test/bufconn"

	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/link/listener"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	askStatus = "GET /status/v1/simple HTTP/1.1\r\nHost: ca\r\n\r\n"
	beginPut  = "PUT /puppet-ca/v1/certificate_request/web1 HTTP/1.1\r\nHost: ca\r\n"
)

// bareBackend takes every request, and panics at what it does not define.
type bareBackend struct{ puppetapi.Backend }

func (bareBackend) Ready() bool { return true }

func (bareBackend) Submit(ctx context.Context, _, _ string, _ []byte) error { return ctx.Err() }

func (bareBackend) Identify(context.Context, *tls.ConnectionState) (state.Peer, error) {
	return state.Peer{}, nil
}

// serveInMemory lets a test run on synctest's clock. It returns what opens a connection and sends text.
func serveInMemory(ctx context.Context, t *testing.T, config *tls.Config, log io.Writer) func(text string) net.Conn {
	port, logger := bufconn.Listen(64), slog.New(slog.NewTextHandler(log, nil))
	handler := &puppetapi.Handler{Backend: bareBackend{}, Logger: logger}
	ended := make(chan error)
	go func() {
		if config != nil {
			ended <- listener.ServeHTTPS(ctx, port, config, handler, logger)
		} else {
			ended <- listener.ServeHTTP(ctx, port, handler, logger)
		}
	}()
	t.Cleanup(func() {
		assert.NoError(t, <-ended)
		time.Sleep(time.Minute)
	})
	return func(text string) net.Conn {
		conn, err := port.Dial()
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		go func() { _, _ = io.WriteString(conn, text) }()
		return conn
	}
}

func statusOn(t *testing.T, conn net.Conn) int {
	t.Helper()
	reply, err := http.ReadResponse(bufio.NewReader(conn), nil)
	require.NoError(t, err)
	require.NoError(t, reply.Body.Close())
	return reply.StatusCode
}

func TestSlowClientsAreCutOff(t *testing.T) {
	for name, tt := range map[string]struct {
		config *tls.Config
		sends  string
		limit  time.Duration
	}{
		"handshake": {&tls.Config{MinVersion: tls.VersionTLS12}, "\x16\x03", 10 * time.Second},
		"header":    {nil, beginPut, 10 * time.Second},
		"body":      {nil, beginPut + "Content-Length: 9\r\n\r\nx", 30 * time.Second},
		"idle":      {nil, askStatus, 2 * time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				began := time.Now()
				_, _ = io.ReadAll(serveInMemory(t.Context(), t, tt.config, io.Discard)(tt.sends))
				assert.Equal(t, tt.limit, time.Since(began).Truncate(10*time.Second))
			})
		})
	}
}

func TestAClientThatDoesNotReadIsCutOff(t *testing.T) {
	for _, request := range []string{askStatus, beginPut + "\r\n"} {
		synctest.Test(t, func(t *testing.T) {
			conn := serveInMemory(t.Context(), t, nil, io.Discard)(request)
			time.Sleep(31 * time.Second)
			_, err := io.WriteString(conn, "x")
			assert.ErrorIs(t, err, io.ErrClosedPipe)
		})
	}
}

func TestOversizeRequestsAreRefusedBeforeTheyEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		send, began := serveInMemory(t.Context(), t, nil, io.Discard), time.Now()
		assert.Equal(t, http.StatusRequestHeaderFieldsTooLarge, statusOn(t, send(beginPut+"X: "+strings.Repeat("x", 40<<10))))
		assert.Equal(t, http.StatusBadRequest, statusOn(t, send(beginPut+"Content-Length: 999999999\r\n\r\n"+strings.Repeat("x", 65<<10))))
		assert.Less(t, time.Since(began), time.Second)
	})
}

func TestAPanicFailsOneRequestAndIsLogged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		send := serveInMemory(t.Context(), t, nil, &log)
		reply, _ := io.ReadAll(send("GET /puppet-ca/v1/certificate/ca HTTP/1.1\r\nHost: ca\r\n\r\n"))
		assert.Empty(t, reply)
		assert.Contains(t, log.String(), "a request panicked")
		assert.Equal(t, http.StatusOK, statusOn(t, send(askStatus)))
	})
}

func TestReadinessGoesBeforeThePort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		told, stop := context.WithCancel(t.Context())
		ctx, cancel := listener.DelayStop(told, 5*time.Second)
		defer cancel()
		send := serveInMemory(ctx, t, nil, io.Discard)
		assert.Equal(t, http.StatusOK, statusOn(t, send(askStatus)))
		stop()
		time.Sleep(4 * time.Second)
		assert.Equal(t, http.StatusServiceUnavailable, statusOn(t, send(askStatus)))
		assert.Equal(t, http.StatusOK, statusOn(t, send(beginPut+"\r\n")))
		time.Sleep(2 * time.Second)
		assert.Error(t, ctx.Err())
	})
}
