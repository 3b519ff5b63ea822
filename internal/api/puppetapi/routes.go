package puppetapi

import (
	"net/http"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

type role int

const (
	public role = iota
	node        // any certificate of this CA that still holds
	admin
)

type routeKey struct {
	method string
	// endpoint ends in a slash if a key, such as a certname, follows.
	endpoint string
}

type route struct {
	role  role
	serve func(*Handler, *call) error
}

// routes is all that may be called under /puppet-ca/v1, and by whom.
var routes = map[routeKey]route{
	{http.MethodGet, "certificate/"}:                 {public, (*Handler).getCertificate},
	{http.MethodGet, "certificate_request/"}:         {public, (*Handler).getRequest},
	{http.MethodPut, "certificate_request/"}:         {public, (*Handler).putRequest},
	{http.MethodGet, "certificate_revocation_list/"}: {public, (*Handler).getCRLs},
	{http.MethodGet, "succession"}:                   {public, (*Handler).getSuccession},

	{http.MethodGet, "expirations"}:          {node, (*Handler).getExpirations},
	{http.MethodPost, "certificate_renewal"}: {node, (*Handler).postRenewal},

	{http.MethodGet, "certificate_status/"}:         {admin, (*Handler).getStatus},
	{http.MethodPut, "certificate_status/"}:         {admin, (*Handler).putStatus},
	{http.MethodDelete, "certificate_status/"}:      {admin, (*Handler).deleteStatus},
	{http.MethodGet, "certificate_statuses/"}:       {admin, (*Handler).getStatuses},
	{http.MethodGet, "certificate_statuses"}:        {admin, (*Handler).getStatusesWithoutKey},
	{http.MethodPut, "certificate_revocation_list"}: {admin, (*Handler).putCRLs},
	{http.MethodPut, "clean"}:                       {admin, (*Handler).putClean},
	{http.MethodPost, "sign"}:                       {admin, (*Handler).postSign},
	{http.MethodPost, "sign/"}:                      {admin, (*Handler).postSignAll},
}

// legacyEndpoints are those that Puppet 3 has under /<environment>/.
var legacyEndpoints = []string{"certificate", "certificate_request", "certificate_revocation_list", "certificate_status", "certificate_statuses"}

// cutCAPath splits a path of the CA API. It does not clean the path first, so
// that a name such as "../x" is refused for what it is.
func cutCAPath(path string) (endpoint, key string, ok bool) {
	prefix, rest, _ := strings.Cut(strings.TrimPrefix(path, "/"), "/")
	if prefix == "puppet-ca" {
		if rest, ok = strings.CutPrefix(rest, "v1/"); !ok {
			return "", "", true
		}
	}
	endpoint, key, keyed := strings.Cut(rest, "/")
	ok = ok || slices.Contains(legacyEndpoints, endpoint)
	if keyed {
		endpoint += "/"
	}
	return endpoint, key, ok
}

// dispatch authorizes a call and serves it. As in Puppet Server, whatever is not listed is forbidden.
func (h *Handler) dispatch(c *call, endpoint string) (err error) {
	r, listed := routes[routeKey{c.request.Method, endpoint}]
	switch {
	case !listed:
		return forbidden(c)
	case r.role == node && c.peer.Certificate == nil:
		return errkind.Forbidden.Errorf("this needs a client certificate from this CA")
	case r.role == admin:
		if c.admin, err = h.Backend.Admin(c.context(), c.peer, c.source()); err != nil {
			return err
		}
	}
	return r.serve(h, c)
}

func forbidden(c *call) error {
	return errkind.Forbidden.Errorf("Forbidden request: %s %.300q is not part of the CA API", c.request.Method, c.request.URL.Path)
}
