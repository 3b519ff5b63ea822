package console

import (
	"crypto/rand"
	"crypto/subtle"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

const (
	// LinkLifetime is how long the link waits to be opened.
	LinkLifetime = 10 * time.Minute

	cookieName = "fleetpki-console"
	// maxFormSize is for maxItems items with the longest names, each of them approved too.
	maxFormSize = 1 << 20
)

var securityHeaders = map[string]string{
	"Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
		"form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
	"Cache-Control":                "no-store",
	"Cross-Origin-Opener-Policy":   "same-origin",
	"Cross-Origin-Resource-Policy": "same-origin",
	"Referrer-Policy":              "no-referrer",
	"X-Content-Type-Options":       "nosniff",
	"X-Frame-Options":              "DENY",
}

// session holds the secrets of the one browser that is let in.
//
// A browser sends a cookie to every port of a host, and so to other users'
// servers. This cookie is therefore bound to a path that they cannot guess, and
// a request needs both: the path alone is in the browser's history.
type session struct {
	address                       string
	code, path, cookie, formToken string
	linkEnds                      time.Time
	entered                       atomic.Bool
}

func newSession(address string, now time.Time) *session {
	return &session{
		// Browsers leave the default port out of Host and Origin.
		address: strings.TrimSuffix(address, ":80"), linkEnds: now.Add(LinkLifetime),
		code: rand.Text(), path: "/" + rand.Text() + "/", cookie: rand.Text(), formToken: rand.Text(),
	}
}

func (s *session) origin() string { return "http://" + s.address }

func (s *session) link() string { return s.origin() + "/enter?code=" + s.code }

func same(given, secret string) bool {
	return subtle.ConstantTimeCompare([]byte(given), []byte(secret)) == 1
}

// harden sets the headers of every reply, and refuses a site that has pointed its own name at loopback.
func (s *session) harden(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for name, value := range securityHeaders {
			w.Header().Set(name, value)
		}
		if r.Host != s.address {
			http.Error(w, "This console answers only as "+s.origin()+". Through a tunnel, use the same port at both ends.", http.StatusMisdirectedRequest)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// enter trades the link for the session.
func (s *session) enter(w http.ResponseWriter, r *http.Request) {
	valid := r.Method == http.MethodGet && same(r.URL.Query().Get("code"), s.code) && time.Now().Before(s.linkEnds)
	if !valid || !s.entered.CompareAndSwap(false, true) {
		refuse(w, "This link does not work", "A link works once, and only for a few minutes. Stop `fleetpki console`, which also ends any session that the link began, and start it again.")
		return
	}
	http.SetCookie(w, &http.Cookie{ //nolint:gosec // Loopback has no TLS, and not every browser keeps a Secure cookie without it.
		Name: cookieName, Value: s.cookie, Path: s.path, HttpOnly: true, SameSite: http.SameSiteStrictMode,
	})
	// After a redirect, a browser that came from another site would withhold the cookie.
	w.Header().Set("Refresh", "0; url="+s.path)
	render(w, http.StatusOK, "entered", view{Title: "Signed in", Content: s.path})
}

// guard lets the session's own pages through to next, without the secret path.
func (s *session) guard(next http.Handler) http.Handler {
	next = http.StripPrefix(strings.TrimSuffix(s.path, "/"), next)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Body = http.MaxBytesReader(w, r.Body, maxFormSize)
		reads := r.Method == http.MethodGet || r.Method == http.MethodHead
		switch {
		case !s.holds(r):
			refuse(w, "Not signed in", "Open the link that `fleetpki console` printed. If it has been used, start the command again for a new one.")
		case !s.fromOwnPage(r), !reads && !same(r.PostFormValue("token"), s.formToken):
			refuse(w, "Request refused", "It did not come from this console's own pages, so nothing was done.")
		default:
			next.ServeHTTP(w, r)
		}
	})
}

// holds looks at every cookie of the name, since a server on another port can plant one beside ours.
func (s *session) holds(r *http.Request) bool {
	return same(r.URL.Path[:min(len(r.URL.Path), len(s.path))], s.path) &&
		slices.ContainsFunc(r.CookiesNamed(cookieName), func(c *http.Cookie) bool { return same(c.Value, s.cookie) })
}

// fromOwnPage refuses "same-site" too, which is what another port is.
func (s *session) fromOwnPage(r *http.Request) bool {
	site, origin := r.Header.Get("Sec-Fetch-Site"), r.Header.Get("Origin")
	if site == "same-origin" && origin == "null" {
		return true // A page that sends no referrer withholds its origin as well.
	}
	return (site == "" || site == "none" || site == "same-origin") && (origin == "" || origin == s.origin())
}

func refuse(w http.ResponseWriter, title, advice string) {
	render(w, http.StatusForbidden, "problem", view{Title: title, Content: advice})
}
