// Package puppetapi serves the Puppet CA's HTTP API. The authority and each
// frontend serve it with this same code.
package puppetapi

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	// The releases whose API this is. Clients choose formats and endpoints by them.
	puppetVersion = "8.10.0"
	serverVersion = "8.7.0"
	// bodyTimeout keeps a slow sender from holding a connection.
	bodyTimeout = 30 * time.Second
)

// Backend is the CA as agents see it. Its errors have kinds.
type Backend interface {
	// Ready reports whether start-up is complete.
	Ready() bool
	// Trust returns the chain and CRLs, or nil if there are none yet.
	Trust() *state.Trust
	// Identify returns a connection's peer, and fails if its certificate no longer holds.
	Identify(context.Context, *tls.ConnectionState) (state.Peer, error)
	// Host returns what is held under a certname, or a NotFound.
	Host(ctx context.Context, name string) (*pb.Host, error)
	// Submit takes a request in PEM from the agent at source. A nil result means that it is stored.
	Submit(ctx context.Context, source, name string, csr []byte) error
}

// Handler serves /puppet-ca and /status.
type Handler struct {
	Backend Backend
	Logger  *slog.Logger
}

// call is one request that has passed authorization.
type call struct {
	http.ResponseWriter
	request *http.Request
	peer    state.Peer
	// key is the rest of the path after the endpoint, such as a certname.
	key string
}

func (c *call) context() context.Context { return c.request.Context() }

// source returns the client's address. Headers could be forged, so it reads none.
func (c *call) source() string {
	host, _, err := net.SplitHostPort(c.request.RemoteAddr)
	if err != nil {
		return c.request.RemoteAddr
	}
	return host
}

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("X-Puppet-Version", puppetVersion)
	if r.ContentLength != 0 {
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(bodyTimeout))
	}
	c := &call{ResponseWriter: w, request: r}
	if err := h.serve(c); err != nil {
		h.fail(c, err)
	}
}

func (h *Handler) serve(c *call) (err error) {
	if c.peer, err = h.Backend.Identify(c.context(), c.request.TLS); err != nil {
		c.Header().Set("Connection", "close")
		return err
	}
	path := c.request.URL.Path
	if service, ok := cutStatusPath(path); ok {
		return h.serveStatus(c, service)
	}
	endpoint, key, ok := cutCAPath(path)
	if !ok {
		return errkind.NotFound.Errorf("this server is a certificate authority and has no %.100q; point the agent's `server` at a compiler, and its `ca_server` here", path)
	}
	c.key = key
	serve, err := h.route(c, endpoint)
	if err != nil {
		return err
	}
	return serve(h, c)
}
