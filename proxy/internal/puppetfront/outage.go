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

// idlePoll is how often a compiler that seems well is looked at.
const idlePoll = 5 * time.Second

var outageCheck = finding.Check{Code: "puppet-upstream-down", Level: finding.Fault, Fix: "start it with plain HTTP on that port, or correct --puppet-upstream"}

func (f *Front) failed(cause error) {
	f.problems.Set(outageCheck, fmt.Errorf("the compiler at %s does not answer, so agents get 503: %w", f.opts.Upstream, cause))
	notify.Wake(f.outages)
}

func (f *Front) answered() { f.problems.Set(outageCheck, nil) }

// probeOutages notices an outage, and its end, even if a load balancer has sent the agents elsewhere.
func (f *Front) probeOutages(ctx context.Context) {
	for pause := time.Duration(0); ; pause = idlePoll {
		select {
		case <-f.outages:
		case <-time.After(pause):
			f.dial(ctx)
			continue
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

// dial makes no request, which would only fill the compiler's access log.
func (f *Front) dial(ctx context.Context) {
	conn, err := f.transport.DialContext(ctx, "tcp", Address(f.opts.Upstream))
	if err == nil {
		_ = conn.Close()
	} else if ctx.Err() == nil {
		f.failed(err)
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
