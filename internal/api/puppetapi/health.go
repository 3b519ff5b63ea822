package puppetapi

import (
	"context"
	"net/http"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/listener"
)

const statusPrefix = "/status/v1/"

type serviceStatus struct {
	Version string `json:"service_version"`
	State   string `json:"state"`
}

func statusName(path string) string {
	return strings.TrimSuffix(strings.TrimPrefix(path, statusPrefix), "/")
}

// answersStatus reports whether a path asks about the CA, or is any health check while
// the CA is not ready: a compiler that runs must not keep its frontend in a load balancer.
// Otherwise the list of services is the compiler's, where there is one.
func (h *Handler) answersStatus(r *http.Request) bool {
	path := r.URL.Path
	return slices.Contains([]string{"simple", "simple/ca", "services/ca"}, statusName(path)) ||
		(strings.HasPrefix(path, statusPrefix+"simple/") || statusName(path) == "services") && !h.ready(r)
}

func (h *Handler) ready(r *http.Request) bool {
	ready, _ := promptly(r, func(context.Context) (bool, error) { return h.Backend.Ready(), nil })
	return ready && !listener.Stopping(r.Context())
}

func (h *Handler) serveStatus(c *call) error {
	if c.request.Method != http.MethodGet && c.request.Method != http.MethodHead {
		return forbidden(c)
	}
	status, service := http.StatusOK, serviceStatus{serverVersion, "running"}
	if !h.ready(c.request) {
		status, service.State = http.StatusServiceUnavailable, "not ready"
	}
	switch name := statusName(c.request.URL.Path); {
	case name == "simple", name == "simple/ca", strings.HasPrefix(name, "simple/") && status != http.StatusOK:
		c.text(status, []byte(service.State))
		return nil
	case name == "services":
		return replyJSON(c, status, map[string]serviceStatus{"ca": service})
	case name == "services/ca":
		return replyJSON(c, status, service)
	default:
		return errkind.NotFound.Errorf("no such service; ask for /status/v1/simple")
	}
}
