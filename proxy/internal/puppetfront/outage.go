package puppetfront

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/fleetpki/fleetpki/internal/finding"
	"github.com/fleetpki/fleetpki/internal/notify"
	"github.com/fleetpki/fleetpki/proxy/internal/retry"
)

var outageCheck = finding.Check{Code: "puppet-upstream-down", Level: finding.Fault, Fix: "start it with plain HTTP on that port, or correct --puppet-upstream"}

func (f *Front) failed(cause error) {
	f.problems.Set(outageCheck, fmt.Errorf("the compiler at %s does not answer, so agents get 503: %w", f.opts.Upstream, cause))
	notify.Wake(f.outages)
}

func (f *Front) answered() { f.problems.Set(outageCheck, nil) }

// probeOutages notices the end of an outage even if a load balancer has sent the agents elsewhere.
func (f *Front) probeOutages(ctx context.Context) {
	for {
		select {
		case <-f.outages:
		case <-ctx.Done():
			return
		}
		backoff := retry.Backoff{Max: 10 * time.Second}
		for up := false; !up; up = f.answers(ctx) {
			if !retry.Sleep(ctx, time.Second+backoff.Next()) {
				return
			}
		}
		f.answered()
	}
}

func (f *Front) answers(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, f.opts.Upstream.String()+"/status/v1/simple", nil)
	if err != nil {
		return false
	}
	response, err := f.transport.RoundTrip(request)
	if err == nil {
		_ = response.Body.Close()
	}
	return err == nil
}
