// Package puppetapi serves the Puppet CA's HTTP API. The authority and each
// frontend serve it with this same code.
package puppetapi

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	// The releases whose API this is. Clients choose formats and endpoints by them.
	puppetVersion = "8.10.0"
	serverVersion = "8.7.0"
	// transferTimeout keeps a slow sender or reader from holding a connection.
	transferTimeout = 30 * time.Second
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
	// Renew returns a new certificate for the one that the agent at source showed, both in DER.
	Renew(ctx context.Context, source string, der []byte) ([]byte, error)
	// EnrolMinion takes the Salt key of a host that bootstraps, and returns where it stands.
	EnrolMinion(context.Context, *pb.EnrolMinionRequest) (*pb.EnrolMinionResponse, error)
	// MasterSigning returns the key that signs the keys of Salt masters, or nil.
	MasterSigning(context.Context) (*pb.MasterSigning, error)
	// SoleMaster returns the one key that all Salt masters have, or nil.
	SoleMaster(context.Context) (*pb.Master, error)
	// AnswerOCSP answers a request from the client at source, both in DER.
	AnswerOCSP(ctx context.Context, source string, request []byte) ([]byte, error)
	// Admin returns the CA as the peer may administer it, or a Forbidden.
	Admin(ctx context.Context, peer state.Peer, source string) (Admin, error)
}

// Handler serves /puppet-ca, its Puppet 3 URLs, the CA's status, /ocsp, and
// what `fleetpki bootstrap` calls.
type Handler struct {
	Backend Backend
	Logger  *slog.Logger
	// Next, if set, serves every other path, once the peer has been identified.
	Next func(http.ResponseWriter, *http.Request, state.Peer)

	faults   flow.LogQuota
	statuses statusCache
}

// call is one request that has passed authorization.
type call struct {
	http.ResponseWriter
	request *http.Request
	peer    state.Peer
	admin   Admin // set on routes for admins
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
	peer, err := promptly(r, func(ctx context.Context) (state.Peer, error) { return h.Backend.Identify(ctx, r.TLS) })
	endpoint, key, isCA := cutCAPath(r.URL.Path)
	own := ownRoute(r.URL.Path)
	if err == nil && h.Next != nil && !isCA && own == nil && !h.answersStatus(r) {
		h.Next(w, r, peer)
		return
	}
	w.Header().Set("X-Puppet-Version", puppetVersion)
	if r.ContentLength != 0 {
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(transferTimeout))
	}
	c := &call{ResponseWriter: w, request: r, peer: peer, key: strings.ToValidUTF8(key, "\uFFFD")}
	switch {
	case err != nil:
		w.Header().Set("Connection", "close")
	case own != nil:
		err = own(h, c)
	case isCA:
		err = h.dispatch(c, endpoint)
	case strings.HasPrefix(r.URL.Path, statusPrefix):
		err = h.serveStatus(c)
	default:
		err = errkind.NotFound.Errorf("this server is a certificate authority and has no %.100q; point the agent's `server` at a compiler, and its `ca_server` here", r.URL.Path)
	}
	if err != nil {
		h.fail(c, err)
	}
}
