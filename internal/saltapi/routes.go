package saltapi

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/internal/errkind"
	"github.com/fleetpki/fleetpki/internal/saltapi/lowstate"
)

const (
	maxBody     = 1 << 20
	bodyTimeout = time.Minute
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
}

type endpoint struct {
	serve func(*exchange) error
	// takesRest allows a longer path. ownFormat replies in neither JSON nor YAML, whatever Accept says.
	takesRest, ownFormat bool
}

var routes = map[string]endpoint{
	"GET /":         {serve: (*exchange).welcome},
	"POST /":        {serve: (*exchange).runAsSession},
	"GET /run":      {serve: (*exchange).welcome},
	"POST /run":     {serve: (*exchange).runWithCredentials},
	"GET /login":    {serve: (*exchange).askForLogin},
	"POST /login":   {serve: (*exchange).login},
	"POST /logout":  {serve: (*exchange).logout},
	"POST /token":   {serve: (*exchange).issueToken},
	"GET /keys":     {serve: (*exchange).showKeys, takesRest: true},
	"POST /keys":    {serve: (*exchange).sendNewKey, ownFormat: true},
	"GET /minions":  {serve: (*exchange).showMinions, takesRest: true},
	"POST /minions": {serve: (*exchange).startJobs},
	"GET /jobs":     {serve: (*exchange).showJobs, takesRest: true},
	"GET /stats":    {serve: (*exchange).showStats},
	"GET /events":   {serve: (*exchange).streamEvents, ownFormat: true},
	"GET /ws":       {serve: (*exchange).streamWebSocket, takesRest: true, ownFormat: true},
	"POST /hook":    {serve: (*exchange).receiveHook, takesRest: true},
}

func (s *Server) handle(w http.ResponseWriter, r *http.Request) {
	s.requests.Add(1)
	s.active.Add(1)
	defer s.active.Add(-1)
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	x := &exchange{settings: s.settings.Load(), server: s, writer: w, request: r, format: jsonFormat}
	if err := x.route(); err != nil {
		x.fail(err)
	}
}

func (x *exchange) route() error {
	if err := x.readBody(); err != nil {
		return err
	}
	if answered, err := x.origins.admit(x.writer, x.request); answered || err != nil {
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

func (x *exchange) serve(route endpoint) error {
	if !route.ownFormat {
		format, err := negotiate(x.request.Header.Values("Accept"))
		if err != nil {
			return err
		}
		x.format = format
	}
	return route.serve(x)
}

func (x *exchange) readBody() (err error) {
	control := http.NewResponseController(x.writer)
	if err := control.SetReadDeadline(time.Now().Add(bodyTimeout)); err != nil {
		return err
	}
	x.body, err = io.ReadAll(http.MaxBytesReader(x.writer, x.request.Body, maxBody))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return statusErrorf(http.StatusRequestEntityTooLarge, "the body is larger than %d bytes; send less at a time", maxBody)
	} else if err != nil {
		return errkind.Invalid.Errorf("the body did not arrive whole: %w", err)
	}
	return control.SetReadDeadline(time.Time{})
}

func (x *exchange) context() context.Context { return x.request.Context() }

func (x *exchange) source() string {
	host, _, _ := net.SplitHostPort(x.request.RemoteAddr)
	return host
}

func (x *exchange) fields() ([]lowstate.Fields, error) {
	return lowstate.Read(x.request.Header.Get("Content-Type"), x.body)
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

func (x *exchange) welcome() error {
	return x.reply(http.StatusOK, object{"return": "Welcome", "clients": lowstate.Clients()})
}

func (x *exchange) showStats() error {
	if _, err := x.sessionUser(); err != nil {
		return err
	}
	s := x.server
	// Dashboards look for CherryPy's names.
	return x.reply(http.StatusOK, object{"CherryPy Applications": object{
		"Enabled": true, "Start Time": epochSeconds(s.started), "Current Time": epochSeconds(time.Now()),
		"Uptime": time.Since(s.started).Seconds(), "Total Requests": s.requests.Load(), "Current Requests": s.active.Load(),
	}})
}
