package puppetapi

import (
	"net/http"
	"strings"

	"github.com/fleetpki/fleetpki/internal/errkind"
)

type endpointFunc func(*Handler, *call) error

type routeKey struct{ method, endpoint string }

// routes is all that may be called under /puppet-ca/v1.
var routes = map[routeKey]endpointFunc{
	{http.MethodGet, "certificate"}:                 (*Handler).getCertificate,
	{http.MethodGet, "certificate_request"}:         (*Handler).getRequest,
	{http.MethodPut, "certificate_request"}:         (*Handler).putRequest,
	{http.MethodGet, "certificate_revocation_list"}: (*Handler).getCRLs,
}

// cutCAPath splits a path of the CA API. It does not clean the path first, so
// that a name such as "../x" is refused for what it is.
func cutCAPath(path string) (endpoint, key string, ok bool) {
	if rest, ok := strings.CutPrefix(path, "/puppet-ca/v1/"); ok {
		endpoint, key, _ = strings.Cut(rest, "/")
		return endpoint, key, true
	}
	return "", "", path == "/puppet-ca" || strings.HasPrefix(path, "/puppet-ca/")
}

// route finds what serves a call. As in Puppet Server, whatever is not listed is forbidden.
func (h *Handler) route(c *call, endpoint string) (endpointFunc, error) {
	serve, ok := routes[routeKey{c.request.Method, endpoint}]
	if !ok {
		return nil, forbidden(c)
	}
	return serve, nil
}

func forbidden(c *call) error {
	return errkind.Forbidden.Errorf("Forbidden request: %s %.300q is not part of the CA API", c.request.Method, c.request.URL.Path)
}
