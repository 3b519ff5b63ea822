package console

import (
	"bytes"
	"cmp"
	"context"
	"embed"
	"errors"
	"html/template"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"google.golang.org/grpc"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/listener"
)

//go:embed static templates
var files embed.FS

// Console is the session of one admin or viewer.
type Console struct {
	admin    pb.AdminServiceClient
	browse   pb.BrowseServiceClient
	ca       pb.CAServiceClient
	listener net.Listener
	session  *session
	// What a form sends is kept under an id, and has an address of its own. So a reload sends nothing again.
	selections shelf[selection]
	outcomes   shelf[outcome]
	lastSent   lastSent
}

// New returns a console that calls the authority over conn. It refuses a listener that is not on loopback.
func New(conn grpc.ClientConnInterface, l net.Listener) (*Console, error) {
	address, err := ParseAddress(l.Addr().String())
	if err != nil {
		return nil, err
	}
	return &Console{
		admin: pb.NewAdminServiceClient(conn), browse: pb.NewBrowseServiceClient(conn), ca: pb.NewCAServiceClient(conn),
		listener: l, session: newSession(address, time.Now()),
	}, nil
}

// shelf keeps the latest values that were put on it. The zero shelf is empty, and safe for concurrent use.
type shelf[T any] struct {
	mu     sync.Mutex
	values [100]T
	next   int
}

func (s *shelf[T]) put(value T) (id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.values[s.next%len(s.values)] = value
	s.next++
	return strconv.Itoa(s.next - 1)
}

func (s *shelf[T]) get(id string) (value T, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n, err := strconv.Atoi(id)
	if err != nil || n >= s.next || n < max(0, s.next-len(s.values)) {
		return value, false
	}
	return s.values[n%len(s.values)], true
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
	pages.Handle("GET /review", c.page("review", c.review))
	pages.Handle("GET /frontends", c.page("frontends", titled("Frontends")))
	pages.Handle("GET /health", c.page("health", titled("Health")))
	pages.Handle("GET /expiries", c.page("expiries", c.expiries))
	pages.Handle("GET /rotation", c.page("rotation", c.rotation))
	pages.Handle("GET /audit", c.page("audit", c.audit))
	pages.HandleFunc("POST /select", c.selectItems)
	pages.HandleFunc("POST /decide", c.decide)
	pages.HandleFunc("POST /changed", c.showChanged)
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
	// Fleet is nil if the authority gave no status, and Trouble then says why in a word or two.
	Fleet   *fleet
	Trouble string
	// Edition is that of the status. The page fetches itself again while the authority's differs.
	Edition string
	Desk    desk
	// Outcome is that of the decision which has led here, if any.
	Outcome *outcomeNotice
	// Content has a type of its own for each template.
	Content any
}

// desk is what every form of a page needs.
type desk struct {
	// Decides is false for a viewer, who is shown no such form. The authority would refuse it anyway.
	Decides bool
	Token   string
	// Here is the page's address, to which a decision leads back.
	Here string
}

// filler gives a view its title and content.
type filler func(ctx context.Context, query url.Values, v *view) error

// titled is the filler of a page that needs only the status, which every view has.
func titled(title string) filler {
	return func(_ context.Context, _ url.Values, v *view) error {
		v.Title = title
		return nil
	}
}

// page serves a template with what fill has found, or else says why it cannot.
func (c *Console) page(name string, fill filler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), callTimeout)
		defer cancel()
		query := r.URL.Query()
		v := view{Page: name, Desk: desk{Token: c.session.formToken, Here: address(r.URL.Path, query)}}
		// An outcome is shown also while the authority is down or hangs, which may be just what it has to say.
		o, decided := c.outcomes.get(query.Get("outcome"))
		patience := callTimeout
		if o.unanswered {
			patience = probeTimeout
		}
		// The status comes first, so that no change falls between the page and its revision.
		status, err := c.status(ctx, patience)
		if err == nil {
			v.Fleet, v.Edition, v.Desk.Decides = &fleet{status}, edition(status), status.GetCaller().GetRole() == pb.Role_ROLE_ADMIN
		} else {
			v.Trouble = trouble(err)
		}
		if decided {
			v.Outcome = &outcomeNotice{o, c.progress(ctx, &v, o.await, o.admitted...)}
		}
		if err = cmp.Or(err, checkQuery(query)); err == nil {
			err = fill(ctx, query, &v)
		}
		if err != nil {
			renderProblem(w, v, err)
			return
		}
		render(w, http.StatusOK, name, v)
	})
}

// address returns that of one of our pages, without the outcome and without what is empty.
func address(path string, query url.Values) string {
	kept := url.Values{}
	for key := range query {
		if key != "outcome" && query.Get(key) != "" {
			kept.Set(key, query.Get(key))
		}
	}
	return strings.TrimSuffix("./"+strings.TrimPrefix(path, "/")+"?"+kept.Encode(), "?")
}

// with returns an address with other values for some keys, which come in pairs.
func with(text string, pairs ...string) string {
	path, rawQuery, _ := strings.Cut(text, "?")
	query, _ := url.ParseQuery(rawQuery)
	for pair := range slices.Chunk(pairs, 2) {
		query.Set(pair[0], pair[1])
	}
	return address(strings.TrimPrefix(path, "."), query)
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
		// Without an edition the page keeps fetching itself. Nothing in the status says when an index is ready.
		code, v.Title, v.Edition = http.StatusServiceUnavailable, "The authority is not answering", ""
		if v.Fleet != nil {
			v.Title = "The authority is busy"
		}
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
