package puppetapi

import (
	"net/http"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/errkind"
)

const statusPrefix = "/status/v1/"

type serviceStatus struct {
	Version string `json:"service_version"`
	State   string `json:"state"`
}

func statusName(path string) string {
	return strings.TrimSuffix(strings.TrimPrefix(path, statusPrefix), "/")
}

// isStatusPath reports whether a path asks about the CA, and not some other service.
func isStatusPath(path string) bool {
	return slices.Contains([]string{"simple", "simple/ca", "services", "services/ca"}, statusName(path))
}

func (h *Handler) serveStatus(c *call) error {
	if c.request.Method != http.MethodGet && c.request.Method != http.MethodHead {
		return forbidden(c)
	}
	status, service := http.StatusOK, serviceStatus{serverVersion, "running"}
	if !h.Backend.Ready() {
		status, service.State = http.StatusServiceUnavailable, "not ready"
		c.Header().Set("Retry-After", retryAfter)
	}
	switch statusName(c.request.URL.Path) {
	case "simple", "simple/ca":
		c.text(status, []byte(service.State))
		return nil
	case "services":
		return replyJSON(c, status, map[string]serviceStatus{"ca": service})
	case "services/ca":
		return replyJSON(c, status, service)
	default:
		return errkind.NotFound.Errorf("no such service; ask for /status/v1/simple")
	}
}
