package saltapi

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
)

// exchange is one request and its reply.
type exchange struct {
	*settings
	server  *Server
	writer  http.ResponseWriter
	request *http.Request
	// rest is the path after the route's name.
	rest   string
	body   []byte
	format format
	// user is set on the routes that need a session.
	user user
	// account pays for the body until the request, and the calls that it left in the background, are done.
	account    *lowstate.Account
	background sync.WaitGroup
	gaps       gaps
}

type endpoint struct {
	serve func(*exchange) error
	// takesRest allows a longer path. ownFormat replies in neither JSON nor YAML, whatever Accept says.
	takesRest, ownFormat bool
	// longBody raises the body's limit from maxShortBody to maxBody.
	longBody bool
	// session refuses a request that shows no valid session token.
	session bool
}

var routes = map[string]endpoint{
	"GET /":         {serve: (*exchange).welcome},
	"POST /":        {serve: (*exchange).runWithSession, session: true, longBody: true},
	"GET /run":      {serve: (*exchange).welcome},
	"POST /run":     {serve: (*exchange).runWithCredentials, longBody: true},
	"GET /login":    {serve: (*exchange).askForLogin},
	"POST /login":   {serve: (*exchange).login},
	"POST /logout":  {serve: (*exchange).logout},
	"POST /token":   {serve: (*exchange).issueToken},
	"GET /keys":     {serve: (*exchange).showKeys, session: true, takesRest: true},
	"POST /keys":    {serve: (*exchange).sendNewKey, ownFormat: true},
	"GET /minions":  {serve: (*exchange).showMinions, session: true, takesRest: true},
	"POST /minions": {serve: (*exchange).startJobs, session: true, longBody: true},
	"GET /jobs":     {serve: (*exchange).showJobs, session: true, takesRest: true},
	"GET /stats":    {serve: (*exchange).showStats, session: true},
	"GET /events":   {serve: (*exchange).streamEvents, ownFormat: true},
	"GET /ws":       {serve: (*exchange).streamWebSocket, takesRest: true, ownFormat: true},
	"POST /hook":    {serve: (*exchange).receiveHook, takesRest: true, longBody: true},
}

func (s *Server) handle(w http.ResponseWriter, r *http.Request) {
	s.requests.Add(1)
	s.active.Add(1)
	defer s.active.Add(-1)
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	x := &exchange{settings: s.settings.Load(), server: s, writer: w, request: r, format: jsonFormat}
	x.account = x.openAccount()
	defer func() {
		go func() {
			x.background.Wait()
			x.account.Close()
		}()
	}()
	if err := x.route(); err != nil {
		x.discardBody()
		x.fail(err)
	}
}

func (x *exchange) route() error {
	// This also bounds the wait for a body that nothing reads.
	if err := http.NewResponseController(x.writer).SetReadDeadline(time.Now().Add(bodyTimeout)); err != nil {
		return err
	}
	if answered, err := x.origins.apply(x.writer, x.request); answered || err != nil {
		return err
	}
	name, rest, _ := strings.Cut(strings.TrimPrefix(x.request.URL.Path, "/"), "/")
	x.rest = strings.TrimSuffix(rest, "/")
	var allowed []string
	for _, method := range []string{http.MethodGet, http.MethodPost} {
		route, known := routes[method+" /"+name]
		if !known || x.rest != "" && !route.takesRest {
			continue
		}
		if method == x.request.Method {
			return x.serve(route)
		}
		allowed = append(allowed, method)
	}
	if allowed == nil {
		return errkind.NotFound.Errorf("there is no such path; post calls to / or /run")
	}
	x.writer.Header().Set("Allow", strings.Join(allowed, ", "))
	return statusErrorf(http.StatusMethodNotAllowed, "this path takes only %s", strings.Join(allowed, " and "))
}

func (x *exchange) serve(route endpoint) (err error) {
	if !route.ownFormat {
		if x.format, err = negotiate(x.request.Header.Values("Accept")); err != nil {
			return err
		}
	}
	limit := int64(maxShortBody)
	if route.longBody {
		limit = maxBody
	}
	if err := x.readBody(limit); err != nil {
		return err
	}
	if route.session {
		if x.user, err = x.sessionUser(); err != nil {
			return err
		}
	}
	return route.serve(x)
}

func (x *exchange) context() context.Context { return x.request.Context() }

func (x *exchange) source() string {
	host, _, _ := net.SplitHostPort(x.request.RemoteAddr)
	return host
}

func (x *exchange) welcome() error {
	return x.reply(http.StatusOK, object{"return": "Welcome", "clients": lowstate.Clients()})
}

func (x *exchange) showStats() error {
	s := x.server
	// Dashboards look for CherryPy's names.
	return x.reply(http.StatusOK, object{"CherryPy Applications": object{
		"Enabled": true, "Start Time": epochSeconds(s.started), "Current Time": epochSeconds(time.Now()),
		"Uptime": time.Since(s.started).Seconds(), "Total Requests": s.requests.Load(), "Current Requests": s.active.Load(),
	}})
}

// RouteName tells what a request is for, by a name from a fixed set that holds no minion id.
func RouteName(r *http.Request) string {
	first, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	name := r.Method + " /" + first
	if _, known := routes[name]; !known {
		return "other"
	}
	return name
}

// origins are the other sites whose pages may call us from a browser.
type origins struct {
	allowed []string
	guard   *http.CrossOriginProtection
}

func newOrigins(listed []string) (origins, error) {
	o := origins{guard: http.NewCrossOriginProtection()}
	for _, origin := range listed {
		origin = strings.ToLower(strings.TrimSuffix(origin, "/"))
		if strings.Contains(origin, "*") || o.guard.AddTrustedOrigin(origin) != nil {
			return origins{}, fmt.Errorf("cors_origins: %q is not one site; list each as https://HOST or https://HOST:PORT", origin)
		}
		o.allowed = append(o.allowed, origin)
	}
	return o, nil
}

// apply sets the CORS headers, answers a preflight, and refuses what another site makes a browser post.
func (o origins) apply(w http.ResponseWriter, r *http.Request) (answered bool, err error) {
	header, origin := w.Header(), r.Header.Get("Origin")
	header.Add("Vary", "Origin")
	preflight := r.Method == http.MethodOptions && origin != ""
	if !slices.Contains(o.allowed, origin) {
		if preflight || o.guard.Check(r) != nil {
			return false, statusErrorf(http.StatusForbidden, "pages of %.100q may not call this API; list that site in cors_origins", origin)
		}
		return false, nil
	}
	header.Set("Access-Control-Allow-Origin", origin)
	header.Set("Access-Control-Allow-Credentials", "true")
	header.Set("Access-Control-Expose-Headers", tokenHeader)
	if preflight {
		header.Set("Access-Control-Allow-Methods", "GET, POST")
		header.Set("Access-Control-Allow-Headers", "Cache-Control, Content-Type, X-Requested-With, "+tokenHeader)
		w.WriteHeader(http.StatusNoContent)
	}
	return preflight, nil
}

const (
	// maxBody is for the routes that take calls or a hook, and maxShortBody for the rest.
	maxBody      = 1 << 20
	maxShortBody = 64 << 10
	bodyTimeout  = time.Minute

	// Requests with a session have memory of their own, which those without cannot use up.
	sessionMemory   = 20 << 20
	anonymousMemory = 20 << 20
	// addressMemory is the part of anonymousMemory that one address can hold.
	addressMemory = 16 << 20
)

// openAccount chooses who pays for the request's memory.
func (x *exchange) openAccount() *lowstate.Account {
	if x.request.ContentLength != 0 {
		if u, err := x.sessionUser(); err == nil {
			return x.server.sessionPool.Open(u.login.GetEauth() + ":" + u.login.GetName())
		}
	}
	return x.server.anonymousPool.Open(netaddr.Network(x.source()))
}

// readBody reads a body of at most limit bytes, once there is memory for it.
func (x *exchange) readBody(limit int64) error {
	tooLarge := statusErrorf(http.StatusRequestEntityTooLarge, "the body is larger than %d bytes; send less at a time", limit)
	size := x.request.ContentLength
	if size > limit {
		return tooLarge
	}
	var body bytes.Buffer
	from := http.MaxBytesReader(x.writer, x.request.Body, limit)
	if size < 0 {
		// A body in chunks has no stated size. Unless it ends at once, it is taken to be the largest.
		if size, _ = io.CopyN(&body, from, bytes.MinRead); size == bytes.MinRead {
			size = limit
		}
	}
	if err := x.account.Await(x.context(), int(size)*lowstate.ByteCost); err != nil {
		return err
	}
	body.Grow(int(size) + bytes.MinRead)
	_, err := body.ReadFrom(from)
	if _, over := errors.AsType[*http.MaxBytesError](err); over {
		return tooLarge
	} else if err != nil {
		return errkind.Invalid.Errorf("the body did not arrive whole: %w", err)
	}
	x.body = body.Bytes()
	if spare := int(size) - len(x.body); spare > 0 {
		x.body = bytes.Clone(x.body)
		x.account.Refund(spare * lowstate.ByteCost)
	}
	return http.NewResponseController(x.writer).SetReadDeadline(time.Time{})
}

// discardBody lets the sender of a refused body finish, since many clients read no answer before that.
func (x *exchange) discardBody() {
	if x.body == nil && x.request.Header.Get("Expect") == "" {
		_, _ = io.CopyN(io.Discard, x.request.Body, 2*maxBody) // The refusal is sent either way.
	}
}

func (x *exchange) fields() ([]lowstate.Fields, error) {
	return lowstate.Read(x.request.Header.Get("Content-Type"), x.body, x.account)
}

func (x *exchange) oneObject() (lowstate.Fields, error) {
	all, err := x.fields()
	if err != nil {
		return nil, err
	}
	if len(all) != 1 {
		return nil, errkind.Invalid.Errorf("the body must hold one object, not %d", len(all))
	}
	return all[0], nil
}
