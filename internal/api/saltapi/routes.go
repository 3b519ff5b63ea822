package saltapi

import (
	"context"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/budget"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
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
	// account pays for the body until the request, and the calls that it left in the background, are done.
	account    *budget.Account
	background sync.WaitGroup
}

type endpoint struct {
	serve func(*exchange) error
	// takesRest allows a longer path. ownFormat replies in neither JSON nor YAML, whatever Accept says.
	takesRest, ownFormat bool
	// longBody raises the body's limit from maxShortBody to maxBody.
	longBody bool
}

var routes = map[string]endpoint{
	"GET /":         {serve: (*exchange).welcome},
	"POST /":        {serve: (*exchange).runAsSession, longBody: true},
	"GET /run":      {serve: (*exchange).welcome},
	"POST /run":     {serve: (*exchange).runWithCredentials, longBody: true},
	"GET /login":    {serve: (*exchange).askForLogin},
	"POST /login":   {serve: (*exchange).login},
	"POST /logout":  {serve: (*exchange).logout},
	"POST /token":   {serve: (*exchange).issueToken},
	"GET /keys":     {serve: (*exchange).showKeys, takesRest: true},
	"POST /keys":    {serve: (*exchange).sendNewKey, ownFormat: true},
	"GET /minions":  {serve: (*exchange).showMinions, takesRest: true},
	"POST /minions": {serve: (*exchange).startJobs, longBody: true},
	"GET /jobs":     {serve: (*exchange).showJobs, takesRest: true},
	"GET /stats":    {serve: (*exchange).showStats},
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
	limit := int64(maxShortBody)
	if route.longBody {
		limit = maxBody
	}
	if err := x.readBody(limit); err != nil {
		return err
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
