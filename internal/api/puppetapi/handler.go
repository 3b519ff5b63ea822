package puppetapi

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strconv"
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
	// CheckIn takes the signed statement of a host that runs `fleetpki renew puppet`.
	CheckIn(context.Context, *pb.CheckInRequest) (*pb.CheckInResponse, error)
	// EnrolMinion takes the Salt key of a host that bootstraps, and returns where it stands.
	EnrolMinion(context.Context, *pb.EnrolMinionRequest) (*pb.EnrolMinionResponse, error)
	// Leave takes the request of a host that asks to be cleaned.
	Leave(context.Context, *pb.LeaveRequest) (*pb.LeaveResponse, error)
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
// what fleetpki itself calls on a host.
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
	own, isOwn := ownRoutes[r.URL.Path]
	if err == nil && h.Next != nil && !isCA && !isOwn && !isOCSP(r.URL.Path) && !h.answersStatus(r) {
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
	case isOwn && r.Method != own.method:
		err = forbidden(c)
	case isOwn:
		err = own.serve(h, c)
	case isOCSP(r.URL.Path):
		err = h.serveOCSP(c)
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

type role int

const (
	public role = iota
	node        // any certificate of this CA that still holds
	admin
)

type routeKey struct {
	method string
	// endpoint ends in a slash if a key, such as a certname, follows.
	endpoint string
}

type route struct {
	role  role
	serve func(*Handler, *call) error
}

// routes is all that may be called under /puppet-ca/v1, and by whom.
var routes = map[routeKey]route{
	{http.MethodGet, "certificate/"}:                 {public, (*Handler).getCertificate},
	{http.MethodGet, "certificate_request/"}:         {public, (*Handler).getRequest},
	{http.MethodPut, "certificate_request/"}:         {public, (*Handler).putRequest},
	{http.MethodGet, "certificate_revocation_list/"}: {public, (*Handler).getCRLs},
	{http.MethodGet, "succession"}:                   {public, (*Handler).getSuccession},
	{http.MethodPost, "check_in"}:                    {public, (*Handler).postCheckIn},

	{http.MethodGet, "expirations"}:          {node, (*Handler).getExpirations},
	{http.MethodPost, "certificate_renewal"}: {node, (*Handler).postRenewal},

	{http.MethodGet, "certificate_status/"}:         {admin, (*Handler).getStatus},
	{http.MethodPut, "certificate_status/"}:         {admin, (*Handler).putStatus},
	{http.MethodDelete, "certificate_status/"}:      {admin, (*Handler).deleteStatus},
	{http.MethodGet, "certificate_statuses/"}:       {admin, (*Handler).getStatuses},
	{http.MethodGet, "certificate_statuses"}:        {admin, (*Handler).getStatusesWithoutKey},
	{http.MethodPut, "certificate_revocation_list"}: {admin, (*Handler).putCRLs},
	{http.MethodPut, "clean"}:                       {admin, (*Handler).putClean},
	{http.MethodPost, "sign"}:                       {admin, (*Handler).postSign},
	{http.MethodPost, "sign/"}:                      {admin, (*Handler).postSignAll},
}

// legacyEndpoints are those that Puppet 3 has under /<environment>/.
var legacyEndpoints = []string{"certificate", "certificate_request", "certificate_revocation_list", "certificate_status", "certificate_statuses"}

// cutCAPath splits a path of the CA API. It does not clean the path first, so
// that a name such as "../x" is refused for what it is.
func cutCAPath(path string) (endpoint, key string, ok bool) {
	prefix, rest, _ := strings.Cut(strings.TrimPrefix(path, "/"), "/")
	if prefix == "puppet-ca" {
		if rest, ok = strings.CutPrefix(rest, "v1/"); !ok {
			return "", "", true
		}
	}
	endpoint, key, keyed := strings.Cut(rest, "/")
	ok = ok || slices.Contains(legacyEndpoints, endpoint)
	if keyed {
		endpoint += "/"
	}
	return endpoint, key, ok
}

// dispatch authorizes a call and serves it. As in Puppet Server, whatever is not listed is forbidden.
func (h *Handler) dispatch(c *call, endpoint string) (err error) {
	r, listed := routes[routeKey{c.request.Method, endpoint}]
	switch {
	case !listed:
		return forbidden(c)
	case r.role == node && c.peer.Certificate == nil && c.request.Header.Get("X-Client-Cert") != "":
		return errkind.Forbidden.Errorf("this needs a client certificate from this CA, and X-Client-Cert counts only from a web server that shows a frontend's --puppet-link-cert")
	case r.role == node && c.peer.Certificate == nil:
		return errkind.Forbidden.Errorf("this needs a client certificate from this CA")
	case r.role == admin:
		if c.admin, err = h.Backend.Admin(c.context(), c.peer, c.source()); err != nil {
			return err
		}
	}
	return r.serve(h, c)
}

func forbidden(c *call) error {
	return errkind.Forbidden.Errorf("Forbidden request: %s %.300q is not part of the CA API", c.request.Method, c.request.URL.Path)
}

// RouteName tells what a request is for, by a name from a fixed set that holds no certname.
func RouteName(r *http.Request) string {
	path := r.URL.Path
	endpoint, _, isCA := cutCAPath(path)
	if _, listed := routes[routeKey{r.Method, endpoint}]; isCA && listed {
		return r.Method + " " + endpoint
	}
	switch {
	case ownRoutes[path].serve != nil:
		return "bootstrap"
	case isOCSP(path):
		return "ocsp"
	case strings.HasPrefix(path, statusPrefix):
		return "status"
	case strings.HasPrefix(path, "/puppet/"):
		return "compiler"
	default:
		return "other"
	}
}

var statusOf = map[errkind.Kind]int{
	errkind.Internal:        http.StatusInternalServerError,
	errkind.Invalid:         http.StatusBadRequest,
	errkind.NotFound:        http.StatusNotFound,
	errkind.Conflict:        http.StatusConflict,
	errkind.Unauthenticated: http.StatusForbidden,
	errkind.Forbidden:       http.StatusForbidden,
	errkind.Unavailable:     http.StatusServiceUnavailable,
	errkind.Exhausted:       http.StatusTooManyRequests,
}

// ReasonHeader carries the code of a refusal, if it has one.
const ReasonHeader = "X-Fleetpki-Reason"

func (h *Handler) fail(c *call, err error) {
	kind, message := errkind.Of(err), err.Error()
	if kind == errkind.Internal {
		h.faults.Spend(h.Logger).Error("a Puppet request failed", "method", c.request.Method, "path", fmt.Sprintf("%.300s", c.request.URL.Path), "error", err)
		message = "the CA could not do this; its log has the cause"
	}
	// Only a host that is not enrolled has nothing better to do than wait for the CA.
	if (kind == errkind.Unavailable || kind == errkind.Exhausted) && !showsCertificate(c.request) {
		SuggestRetry(c, c.request, retryAfter)
	}
	if code := errkind.CodeOf(err); code != "" {
		c.Header().Set(ReasonHeader, string(code))
	}
	c.text(statusOf[kind], []byte(message+"\n"))
}

// text replies in plain text. Even an empty reply needs a type, for Puppet 3.
func (c *call) text(status int, body []byte) { c.reply(status, "text/plain", body) }

func (c *call) reply(status int, mediaType string, body ...[]byte) {
	size := 0
	for _, part := range body {
		size += len(part)
	}
	header := c.Header()
	header.Set("Content-Type", mediaType)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Content-Length", strconv.Itoa(size))
	c.begin(status)
	for _, part := range body {
		if _, err := c.Write(part); err != nil { //nolint:gosec // Replies are never HTML.
			return // A client that has gone needs no answer.
		}
	}
}

// begin sends the status. Even without a body, a client that does not read could hold the connection.
func (c *call) begin(status int) {
	c.limitWrite()
	c.WriteHeader(status)
}

func (c *call) limitWrite() {
	_ = http.NewResponseController(c.ResponseWriter).SetWriteDeadline(time.Now().Add(transferTimeout))
}

// stream writes part of a reply, and gives the client a limited time to take it.
func (c *call) stream(part []byte) error {
	if len(part) == 0 {
		return nil
	}
	c.limitWrite()
	_, err := c.Write(part) //nolint:gosec,nolintlint // Replies are plain text or JSON, never HTML.
	return err
}

func replyJSON[T any](c *call, status int, value T) error {
	body, err := json.Marshal(value)
	if err == nil {
		c.reply(status, "application/json", body)
	}
	return err
}

// body reads the request's body, and stops as soon as it passes limit.
func (c *call) body(limit int64) ([]byte, error) {
	body, err := io.ReadAll(http.MaxBytesReader(c.ResponseWriter, c.request.Body, limit))
	if _, tooLong := errors.AsType[*http.MaxBytesError](err); tooLong {
		return nil, errkind.Invalid.Errorf("the body is over the limit of %d KiB; send less", limit>>10)
	}
	if err != nil {
		return nil, errkind.Invalid.Errorf("the body did not arrive whole; send it again")
	}
	// Left in place, the deadline would cancel a request that takes long to serve.
	_ = http.NewResponseController(c.ResponseWriter).SetReadDeadline(time.Time{})
	return body, nil
}
