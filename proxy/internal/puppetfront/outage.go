package puppetfront

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/proxy/internal/retry"
)

const (
	// idlePoll is how often a compiler that seems well is looked at.
	idlePoll = 5 * time.Second
	// longestRestart is how long a compiler may take to come back from a restart.
	longestRestart = 2 * time.Minute
)

var outageCheck = finding.Check{Code: "puppet-upstream-down", Level: finding.Fault, Fix: "start it with plain HTTP on that port, or correct --puppet-upstream"}

func (f *Front) failed(cause error) {
	f.downSince.CompareAndSwap(nil, new(time.Now()))
	fix := outageCheck.Fix
	if f.opts.Identity != nil {
		fix = "start it, or correct --puppet-upstream; if it runs, give it ssl-port, ssl-cert and ssl-key, " + admitFrontendAlone
	}
	f.problems.Set(outageCheck, errkind.WithFix(fix, "the compiler at %s does not answer, so agents get 503: %w", f.opts.Upstream, cause))
	flow.Wake(f.outages)
}

func (f *Front) answered() {
	f.downSince.Store(nil)
	f.problems.Set(outageCheck, nil)
}

// mayBeRestarting reports whether the compiler is worth an agent's wait. Once
// it is not, the agent does better to apply its cached catalog.
func (f *Front) mayBeRestarting() bool {
	since := f.downSince.Load()
	return since == nil || time.Since(*since) < longestRestart
}

// probeOutages notices an outage, and its end, even if a load balancer has sent the agents elsewhere.
func (f *Front) probeOutages(ctx context.Context) {
	for pause := time.Duration(0); ; pause = idlePoll {
		select {
		case <-f.outages:
		case <-time.After(pause):
			f.look(ctx)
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

// look makes a request only over TLS, where nothing less shows that the compiler admits the frontend.
func (f *Front) look(ctx context.Context) {
	conn, err := f.transport.DialContext(ctx, "tcp", Address(f.opts.Upstream))
	if err == nil {
		_ = conn.Close()
	}
	if err == nil && f.opts.Identity != nil {
		f.checkExposure(ctx)
		if _, err = f.askStatus(ctx, f.transport); errors.Is(err, context.DeadlineExceeded) {
			return // A compiler that is only busy has not failed.
		}
	}
	if err != nil && ctx.Err() == nil {
		f.failed(err)
	}
}

func (f *Front) answers(ctx context.Context) bool {
	if f.opts.Identity != nil {
		f.checkExposure(ctx)
	}
	_, err := f.askStatus(ctx, f.transport)
	return err == nil
}

// askStatus returns the status of the compiler's reply to a request that costs it little.
func (f *Front) askStatus(ctx context.Context, transport *http.Transport) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, f.opts.Upstream.String()+"/status/v1/simple", nil)
	if err != nil {
		return 0, err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return 0, err
	}
	_ = response.Body.Close()
	return response.StatusCode, nil
}
