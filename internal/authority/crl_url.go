package authority

import (
	"cmp"
	"context"
	"errors"
	"net"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/crlpoint"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	// pointTimeout bounds one look at the distribution point, and pointRetry is the pause after a bad one.
	pointTimeout, pointRetry = 10 * time.Second, 2 * time.Second
	// pointLag is how long it may serve an earlier list, as a frontend does for a moment and a copy for longer.
	pointLag = 5 * time.Minute
	pointFix = "give the authority or a frontend --ocsp-listen, and have the URL lead to that port with its query and without a redirect; or correct --crl-url"
)

var (
	pointCheck       = finding.Check{Code: "crl-url", Level: finding.Fault, Fix: pointFix}
	unseenPointCheck = finding.Check{Code: "crl-url", Level: finding.Unknown, Fix: "see that the authority can resolve and reach that host; " + pointFix}
)

// watchDistributionPoint fetches --crl-url until ctx ends. Any server may be the one
// behind it, so only that shows whether the certificates which name it can be checked.
func (a *Authority) watchDistributionPoint(ctx context.Context) {
	var watch pointWatch
	for ctx.Err() == nil {
		reloaded, pause := a.reloaded.Next(), maintenanceInterval
		found := watch.look(ctx, a.settings().signing.CRLURL, a.Trust(), a.now())
		if ctx.Err() != nil {
			return
		}
		before := a.lastPoint.Swap(&pointResult{watch.url, found})
		if found != nil {
			if pause = pointRetry; before == nil || before.found == nil {
				a.log.Error("services cannot fetch the CRL", "cause", found.GetCause(), "fix", found.GetFix())
			}
		}
		select {
		case <-reloaded:
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
}

// pointResult is what a look at a URL found wrong, if anything.
type pointResult struct {
	url   string
	found *pb.HealthFinding
}

func (a *Authority) pointFindings() []*pb.HealthFinding {
	switch url, last := a.settings().signing.CRLURL, a.lastPoint.Load(); {
	case url == "":
		return nil
	case last == nil || last.url != url:
		return []*pb.HealthFinding{unseenPointCheck.Found(commit.OwnSubject, errkind.WithFix("ask again in a moment", "%s has not been tried yet", url))}
	case last.found != nil:
		return []*pb.HealthFinding{last.found}
	default:
		return nil
	}
}

type pointWatch struct {
	url string
	// staleSince is when the point began to lag, or zero.
	staleSince time.Time
}

func (w *pointWatch) look(ctx context.Context, point string, trust *state.Trust, now time.Time) *pb.HealthFinding {
	if w.url = point; point == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, pointTimeout)
	defer cancel()
	for _, issuer := range trust.Issuers {
		url := crlpoint.Of(point, issuer)
		err := crlpoint.Verify(ctx, url, issuer, trust.Lists[ca.IssuerID(issuer)].WithRaw())
		if err == nil {
			continue
		}
		if errors.Is(err, crlpoint.ErrStale) {
			if w.staleSince = cmp.Or(w.staleSince, now); now.Sub(w.staleSince) < pointLag {
				return nil
			}
		}
		// The authority may be kept from a server that others reach.
		if _, unresolved := errors.AsType[*net.DNSError](err); unresolved || ctx.Err() != nil {
			return unseenPointCheck.Foundf(commit.OwnSubject, "nobody knows whether %s, which certificates name, serves the CRL: %w", url, err)
		}
		return pointCheck.Foundf(commit.OwnSubject, "%s, which certificates name, does not serve the CRL of %q: %w", url, issuer.Subject.CommonName, err)
	}
	w.staleSince = time.Time{}
	return nil
}
