package puppetapi

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	// agentTimeout is how long the CA may hold up the run of an enrolled agent.
	agentTimeout = 3 * time.Second
	// backgroundTimeout is how long work goes on after its client was sent away.
	backgroundTimeout = time.Minute
	// retryAfter is how long a host that enrols is told to sleep.
	retryAfter = 15 * time.Second
)

var errSlow = errkind.Unavailable.Errorf("the CA did not answer within %v; try again later", agentTimeout)

// cannotWait picks out what an enrolled agent asks before it gets its catalog:
// a server's status, the CA bundle, the CRLs and a renewal. After an error it goes
// on with what it has, or to its next server, so a quick one serves it best.
func cannotWait(r *http.Request) bool {
	switch endpoint, key, isCA := cutCAPath(r.URL.Path); {
	case !isCA:
		return strings.HasPrefix(r.URL.Path, statusPrefix)
	case endpoint == "certificate/":
		return key == "ca" || showsCertificate(r)
	default:
		return slices.Contains([]string{"certificate_revocation_list/", "certificate_renewal", "expirations"}, endpoint)
	}
}

func showsCertificate(r *http.Request) bool { return r.TLS != nil && len(r.TLS.PeerCertificates) > 0 }

// promptly calls ask, and gives up after agentTimeout if the request cannot wait. The
// call then goes on, so that the next attempt finds a slow renewal done.
func promptly[T any](r *http.Request, ask func(context.Context) (T, error)) (none T, _ error) {
	if !cannotWait(r) {
		return ask(r.Context())
	}
	var (
		value    T
		err      error
		panicked error
	)
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), agentTimeout+backgroundTimeout)
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer cancel()
		// The HTTP server catches a panic only in the request's own goroutine.
		defer errkind.Recover(&panicked)
		value, err = ask(ctx)
	}()
	select {
	case <-done:
		if panicked != nil {
			panic(panicked)
		}
		return value, err
	case <-r.Context().Done():
		cancel()
		return none, r.Context().Err()
	case <-time.After(agentTimeout):
		return none, errSlow
	}
}

// SuggestRetry adds Retry-After to a 429 or 503, if the client is better off for
// it. An agent obeys a hundred times over, with its run standing still.
func SuggestRetry(w http.ResponseWriter, r *http.Request, after time.Duration) {
	if !cannotWait(r) && !tripsOverRetryAfter(r.UserAgent()) {
		w.Header().Set("Retry-After", strconv.Itoa(int(after.Seconds())))
	}
}

// tripsOverRetryAfter picks out the agents that close their connection while it is
// in use, and report a Ruby error in place of our reply. Puppet 7.26 and 8.2 mended that.
func tripsOverRetryAfter(userAgent string) bool {
	var major, minor int
	if _, err := fmt.Sscanf(userAgent, "Puppet/%d.%d", &major, &minor); err != nil {
		return false
	}
	return major == 6 && minor >= 14 || major == 7 && minor < 26 || major == 8 && minor < 2
}
