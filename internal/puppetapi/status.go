package puppetapi

import (
	"net/http"
	"strings"

	"github.com/fleetpki/fleetpki/internal/errkind"
)

type serviceStatus struct {
	Version string `json:"service_version"`
	State   string `json:"state"`
}

func cutStatusPath(path string) (string, bool) { return strings.CutPrefix(path, "/status/v1/") }

func (h *Handler) serveStatus(c *call, path string) error {
	if c.request.Method != http.MethodGet && c.request.Method != http.MethodHead {
		return forbidden(c)
	}
	status, service := http.StatusOK, serviceStatus{serverVersion, "running"}
	if !h.Backend.Ready() {
		status, service.State = http.StatusServiceUnavailable, "starting"
		c.Header().Set("Retry-After", retryAfter)
	}
	switch strings.TrimSuffix(path, "/") {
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
