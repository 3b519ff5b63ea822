package saltapi

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
)

// origins are the other sites whose pages may call us from a browser.
type origins struct {
	allowed []string
	guard   *http.CrossOriginProtection
}

func newOrigins(listed []string) (origins, error) {
	o := origins{guard: http.NewCrossOriginProtection()}
	for _, origin := range listed {
		origin = strings.ToLower(strings.TrimSuffix(origin, "/"))
		if strings.Contains(origin, "*") || o.guard.AddTrustedOrigin(origin) != nil {
			return origins{}, fmt.Errorf("cors_origins: %q is not one site; list each as https://HOST or https://HOST:PORT", origin)
		}
		o.allowed = append(o.allowed, origin)
	}
	return o, nil
}

// admit sets the CORS headers, answers a preflight, and refuses what another site makes a browser post.
func (o origins) admit(w http.ResponseWriter, r *http.Request) (answered bool, err error) {
	header, origin := w.Header(), r.Header.Get("Origin")
	header.Add("Vary", "Origin")
	preflight := r.Method == http.MethodOptions && origin != ""
	if !slices.Contains(o.allowed, origin) {
		if preflight || o.guard.Check(r) != nil {
			return false, statusErrorf(http.StatusForbidden, "pages of %.100q may not call this API; list that site in cors_origins", origin)
		}
		return false, nil
	}
	header.Set("Access-Control-Allow-Origin", origin)
	header.Set("Access-Control-Allow-Credentials", "true")
	header.Set("Access-Control-Expose-Headers", tokenHeader)
	if preflight {
		header.Set("Access-Control-Allow-Methods", "GET, POST")
		header.Set("Access-Control-Allow-Headers", "Cache-Control, Content-Type, X-Requested-With, "+tokenHeader)
		w.WriteHeader(http.StatusNoContent)
	}
	return preflight, nil
}
