// Package console serves an admin's web pages on loopback. It is a client of
// the authority, and can do only what the admin's own certificate allows.
package console

import (
	"context"
	"embed"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"google.golang.org/grpc"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/listener"
)

//go:embed static templates
var files embed.FS

// Console is one admin's session.
type Console struct {
	admin       pb.AdminServiceClient
	audit       pb.AuditServiceClient
	listener    net.Listener
	session     *session
	outcomes    *lru.Cache[int, outcome]
	lastSent    lastSent
	nextOutcome int
}

// New returns a console that calls the authority over conn. It refuses a listener that is not on loopback.
func New(conn grpc.ClientConnInterface, l net.Listener) (*Console, error) {
	address, err := ParseAddress(l.Addr().String())
	if err != nil {
		return nil, err
	}
	outcomes, err := lru.New[int, outcome](keptOutcomes)
	return &Console{
		admin: pb.NewAdminServiceClient(conn), audit: pb.NewAuditServiceClient(conn),
		listener: l, session: newSession(address, time.Now()), outcomes: outcomes,
	}, err
}

// ParseAddress checks that an address to listen on is on loopback. It takes no
// name but localhost, since a name could resolve to anything.
func ParseAddress(address string) (string, error) {
	if host, port, err := net.SplitHostPort(address); err == nil && (host == "" || host == "localhost") {
		address = net.JoinHostPort("127.0.0.1", port)
	}
	parsed, err := netip.ParseAddrPort(address)
	if err != nil || !parsed.Addr().IsLoopback() {
		return "", errors.New("the console listens on loopback only; write 127.0.0.1:PORT or [::1]:PORT, and reach it from elsewhere with `ssh -L`")
	}
	return parsed.String(), nil
}

// Link returns the address that lets in one browser, once. It is a secret.
func (c *Console) Link() string { return c.session.link() }

// Serve answers until ctx ends.
func (c *Console) Serve(ctx context.Context, logger *slog.Logger) error {
	pages := http.NewServeMux()
	pages.Handle("GET /{$}", c.page("waiting", c.waiting))
	pages.Handle("GET /hosts", c.page("hosts", c.hosts))
	pages.Handle("GET /host", c.page("host", c.host))
	pages.Handle("GET /revoke", c.page("revoke", c.confirmRevocation))
	pages.Handle("GET /frontends", c.page("frontends", frontends))
	pages.Handle("GET /expiries", c.page("expiries", c.expiries))
	pages.HandleFunc("POST /decide", c.decide)
	pages.HandleFunc("GET /outcome", c.showOutcome)
	pages.HandleFunc("GET /edition", c.showEdition)

	public := http.NewServeMux()
	public.Handle("GET /static/{file}", http.FileServerFS(files))
	public.HandleFunc("GET /enter", c.session.enter)
	public.Handle("/", c.session.guard(pages))
	return listener.ServeHTTP(ctx, c.listener, c.session.harden(public), logger)
}
