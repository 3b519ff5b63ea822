package listener

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/flow"
)

// StopTimeout is how long requests under way may take once a server is told to stop.
const StopTimeout = 10 * time.Second

// Listen opens a TCP port. Its errors name the flag that gave the address.
func Listen(ctx context.Context, address, flag string) (net.Listener, error) {
	l, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	switch {
	case err == nil:
		return l, nil
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, fmt.Errorf("cannot listen on %s: the port is already in use; stop what holds it, or choose another with %s", address, flag)
	case errors.Is(err, os.ErrPermission):
		return nil, fmt.Errorf("cannot listen on %s: permission denied; choose a port above 1023 with %s", address, flag)
	default:
		return nil, fmt.Errorf("cannot listen on %s: %w; give %s as HOST:PORT or :PORT, with an address of this machine", address, err, flag)
	}
}

// Off is the address of a port that is open by default, and is to stay closed.
const Off = "off"

// Address returns that of a listener, or Off for nil.
func Address(l net.Listener) string {
	if l == nil {
		return Off
	}
	return l.Addr().String()
}

// ListenIfAsked is Listen for a port that is off while its address is empty or Off. The
// listener is then nil. The caller calls release in either case.
func ListenIfAsked(ctx context.Context, address, flag string) (l net.Listener, release func(), err error) {
	if address == "" || address == Off {
		return nil, func() {}, nil
	}
	l, err = Listen(ctx, address, flag)
	return l, func() { _ = l.Close() }, err
}

// Option adjusts the server of ServeHTTP.
type Option func(*http.Server)

// WithConnState has hook, unless it is nil, told of each connection's changes of state.
func WithConnState(hook func(net.Conn, http.ConnState)) Option {
	return func(server *http.Server) { server.ConnState = hook }
}

// ServeHTTPS is ServeHTTP under TLS.
func ServeHTTPS(ctx context.Context, l net.Listener, config *tls.Config, handler http.Handler, logger *slog.Logger, options ...Option) error {
	return serve(ctx, tls.NewListener(&meteredListener{Listener: l}, config), handler, logger, options)
}

// ServeHTTP serves HTTP/1.1 on l until ctx ends, and then lets open requests finish.
func ServeHTTP(ctx context.Context, l net.Listener, handler http.Handler, logger *slog.Logger, options ...Option) error {
	return serve(ctx, &meteredListener{Listener: l}, handler, logger, options)
}

func serve(ctx context.Context, l net.Listener, handler http.Handler, logger *slog.Logger, options []Option) error {
	server := &http.Server{
		Handler:           logPanics(limitHeaders(handler), logger),
		BaseContext:       func(net.Listener) context.Context { return context.WithoutCancel(ctx) },
		ReadHeaderTimeout: 10 * time.Second,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    32 << 10,
		// Mostly failed handshakes, which any port scan causes.
		ErrorLog: slog.NewLogLogger(logger.Handler(), slog.LevelDebug),
	}
	for _, apply := range options {
		apply(server)
	}
	server.ConnState = new(Connections).track(server.ConnState)
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(l) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), StopTimeout)
	defer cancel()
	if server.Shutdown(grace) != nil {
		return server.Close()
	}
	return nil
}

type stopKey struct{}

// DelayStop returns a context that ends delay after ctx does. In between,
// servers that run under it go on serving, and [Stopping] is true.
func DelayStop(ctx context.Context, delay time.Duration) (context.Context, context.CancelFunc) {
	serving, cancel := context.WithCancel(context.WithValue(context.WithoutCancel(ctx), stopKey{}, ctx))
	context.AfterFunc(ctx, func() { time.AfterFunc(delay, cancel) })
	return serving, cancel
}

// Stopping reports whether the server of a request is about to stop, and so should fail its health check.
func Stopping(request context.Context) bool {
	told, ok := request.Value(stopKey{}).(context.Context)
	return ok && told.Err() != nil
}

// logPanics reports a handler's panic as the fault it is. The connection is
// then cut, so that half a reply cannot pass for a whole one.
func logPanics(handler http.Handler, logger *slog.Logger) http.Handler {
	var quota flow.LogQuota
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer func() {
			cause := recover()
			if cause == nil {
				return
			}
			if cause != http.ErrAbortHandler { //nolint:errorlint // It is panicked with as it is.
				quota.Spend(logger).Error("a request panicked", "cause", cause, "stack", string(debug.Stack()))
			}
			panic(http.ErrAbortHandler)
		}()
		handler.ServeHTTP(w, r)
	})
}
