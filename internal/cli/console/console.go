package console

import (
	"bytes"
	"context"
	"crypto/sha256"
	"embed"
	"encoding/hex"
	"errors"
	"fmt"
	"html/template"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	lru "github.com/hashicorp/golang-lru/v2"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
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

const (
	callTimeout = 30 * time.Second
	// maxNameSize is that of a minion id, the longest name.
	maxNameSize = 255
)

var templates = template.Must(template.New("").Funcs(formats).ParseFS(files, "templates/*.html"))

// view is what the template of a page is given.
type view struct {
	Title string
	// Page is the name of the template, and is empty outside the session.
	Page string
	// Fleet is nil if the authority did not answer.
	Fleet *fleet
	// Edition is that of the status. The page fetches itself again while the authority's differs.
	Edition string
	// Content has a type of its own for each template.
	Content any
}

// filler gives a view its title and content.
type filler func(ctx context.Context, query url.Values, v *view) error

// page serves a template with what fill has found, or else says why it cannot.
func (c *Console) page(name string, fill filler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), callTimeout)
		defer cancel()
		// The status comes first, so that no change falls between the page and its revision.
		v, err := c.newView(ctx, name)
		if err == nil {
			err = checkQuery(r.URL.Query())
		}
		if err == nil {
			err = fill(ctx, r.URL.Query(), &v)
		}
		if err != nil {
			renderProblem(w, v, err)
			return
		}
		render(w, http.StatusOK, name, v)
	})
}

// newView returns a usable view even with an error.
func (c *Console) newView(ctx context.Context, page string) (view, error) {
	status, err := c.admin.Status(ctx, &pb.StatusRequest{})
	v := view{Page: page, Edition: edition(status)}
	if err == nil {
		v.Fleet = &fleet{status}
	}
	return v, err
}

func checkQuery(query url.Values) error {
	for key := range query {
		if value := query.Get(key); len(value) > maxNameSize || !utf8.ValidString(value) {
			return errkind.Invalid.Errorf("a name or search must be UTF-8 text of at most %d bytes", maxNameSize)
		}
	}
	return nil
}

func renderProblem(w http.ResponseWriter, v view, err error) {
	var code int
	switch errkind.Of(err) {
	case errkind.Unavailable, errkind.Exhausted:
		code, v.Title = http.StatusServiceUnavailable, "The authority is not answering"
	case errkind.Unauthenticated, errkind.Forbidden:
		code, v.Title = http.StatusForbidden, "Not allowed"
	case errkind.NotFound:
		code, v.Title = http.StatusNotFound, "Not found"
	case errkind.Invalid, errkind.Conflict:
		code, v.Title = http.StatusBadRequest, "That cannot be shown"
	default:
		code, v.Title = http.StatusBadGateway, "The authority failed"
	}
	v.Content = err.Error()
	render(w, code, "problem", v)
}

// render never sends half a page, which could show a button without its warning.
func render(w http.ResponseWriter, code int, name string, v view) {
	var page bytes.Buffer
	if err := templates.ExecuteTemplate(&page, name, v); err != nil {
		http.Error(w, "This page could not be made: "+err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(code)
	_, _ = page.WriteTo(w)
}

// formats are the templates' functions. Escaping markup is not enough for
// untrusted text: name and text also spell out what would hide or reorder it.
var formats = template.FuncMap{
	"name":    display.Name,
	"text":    display.Text,
	"foreign": display.Foreign,
	"word":    word,
	"number":  number,
	"date":    formatTime("2006-01-02"),
	"time":    formatTime("2006-01-02 15:04:05 UTC"),
}

// word is display.Word as prose, such as "token created".
func word(value fmt.Stringer) string { return strings.ReplaceAll(display.Word(value), "_", " ") }

func number(n uint64) string {
	digits := strconv.FormatUint(n, 10)
	for i := len(digits) - 3; i > 0; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}

func formatTime(layout string) func(*timestamppb.Timestamp) string {
	return func(t *timestamppb.Timestamp) string {
		if t == nil {
			return ""
		}
		return t.AsTime().Format(layout)
	}
}

// probeTimeout is for calls whose silence is itself something to show. It is shorter than the
// patience of static/live.js, so that a page can tell a hanging authority from a hanging console.
const probeTimeout = 4 * time.Second

// edition is a digest that changes whenever a page may have: with the log, and with the health
// of the fleet, which changes without an entry in the log. It is empty without a status.
func edition(status *pb.StatusResponse) string {
	if status == nil {
		return ""
	}
	sum := sha256.New()
	fmt.Fprintln(sum, status.GetRevision())
	for _, f := range status.GetFrontends() {
		fmt.Fprintf(sum, "%q %t %d\n", f.GetName(), f.GetConnected(), f.GetLag())
	}
	for _, f := range status.GetFindings() {
		fmt.Fprintf(sum, "%q %d %q %q\n", f.GetSubject(), f.GetLevel(), f.GetCause(), f.GetFix())
	}
	return hex.EncodeToString(sum.Sum(nil))
}

// showEdition is polled by each visible page. An answer is the page's evidence that the console
// and the authority are both alive, and tells it whether to fetch itself again.
func (c *Console) showEdition(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), probeTimeout)
	defer cancel()
	status, err := c.admin.Status(ctx, &pb.StatusRequest{})
	if err != nil {
		cause := "The authority did not answer: " + err.Error()
		if ctx.Err() != nil {
			cause = fmt.Sprintf("The authority did not answer within %.0f seconds.", probeTimeout.Seconds())
		}
		http.Error(w, cause, http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", "text/plain")
	fmt.Fprint(w, edition(status))
}
