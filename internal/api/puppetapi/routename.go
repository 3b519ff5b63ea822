package puppetapi

import (
	"net/http"
	"strings"
)

// RouteName tells what a request is for, by a name from a fixed set that holds no certname.
func RouteName(r *http.Request) string {
	path := r.URL.Path
	endpoint, _, isCA := cutCAPath(path)
	if _, listed := routes[routeKey{r.Method, endpoint}]; isCA && listed {
		return r.Method + " " + endpoint
	}
	switch {
	case path == MinionKeyPath, path == MasterSignPath, path == MasterKeyPath:
		return "bootstrap"
	case path == ocspPath, strings.HasPrefix(path, ocspPath+"/"):
		return "ocsp"
	case strings.HasPrefix(path, statusPrefix):
		return "status"
	case strings.HasPrefix(path, "/puppet/"):
		return "compiler"
	default:
		return "other"
	}
}

// OCSPRouteName is RouteName for the port that [Handler.OCSP] serves.
func OCSPRouteName(*http.Request) string { return "ocsp" }
