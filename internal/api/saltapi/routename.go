package saltapi

import (
	"net/http"
	"strings"
)

// RouteName tells what a request is for, by a name from a fixed set that holds no minion id.
func RouteName(r *http.Request) string {
	first, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	name := r.Method + " /" + first
	if _, known := routes[name]; !known {
		return "other"
	}
	return name
}

// Wrap puts middleware around every request. It must be called before Serve.
func (s *Server) Wrap(middleware func(http.Handler) http.Handler) { s.handler = middleware(s.handler) }
