package authority

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/skim"
)

// CountExpiries counts the signed hosts that the caller covers, by the month in
// which their latest certificates end. One that cannot be read counts as expired.
func (a *Authority) CountExpiries(ctx context.Context, c Caller) (*pb.CountExpiriesResponse, error) {
	if err := c.Require(pb.Role_ROLE_ADMIN); err != nil {
		return nil, err
	}
	reply, now, byMonth := &pb.CountExpiriesResponse{}, a.now(), map[time.Time]uint64{}
	err := a.eachHostEnd(ctx, c, func(_ string, _, end time.Time) {
		if now.After(end) {
			reply.Expired++
		} else {
			byMonth[time.Date(end.Year(), end.Month(), 1, 0, 0, 0, 0, time.UTC)]++
		}
	})
	for _, start := range slices.SortedFunc(maps.Keys(byMonth), time.Time.Compare) {
		reply.Months = append(reply.Months, &pb.MonthCount{Start: timestamppb.New(start), Hosts: byMonth[start]})
	}
	return reply, err
}

const (
	// expiryHorizon is short of the 30 days at which agents renew of their own accord.
	expiryHorizon = 21 * 24 * time.Hour
	// A count reads every signed host, so it is reused for countRest times what it
	// took. Status is then exact in a small fleet, and cheap beside a million hosts.
	countRest = 20
	// countWait is how long Status waits for a count, which then goes on without it.
	countWait = 2 * time.Second
	maxNamed  = 10
	hostsFix  = "`fleetpki list --expiring 21d` shows them; `fleetpki clean NAME` those that are gone, and enrol the others again with `fleetpki token create --role agent --name NAME --replace`"
)

var (
	endingCheck    = finding.Check{Code: "host-expiry", Level: finding.Fault, Fix: hostsFix}
	endedCheck     = finding.Check{Code: "host-expired", Level: finding.Fault, Fix: hostsFix}
	postdatedCheck = finding.Check{Code: "host-postdated", Level: finding.Fault, Fix: "`fleetpki clean NAME` each, remove its certificate from the host, and enrol it again"}
	uncountedCheck = finding.Check{Code: "host-expiry", Level: finding.Unknown, Fix: "ask again in a minute; if it stays so, read the authority's log"}
)

// expiryCount is one count of the hosts whose certificates end soon, or have ended.
type expiryCount struct {
	// done is closed once the other fields are set.
	done          chan struct{}
	counts        *pb.HostExpiry
	ending, ended []string // the first few
	// postdated are the first few of those whose certificates have yet to begin.
	postdated      []string
	postdatedCount uint64
	err            error
	staleAt        time.Time
	// previous stands in until then.
	previous *expiryCount
}

// expiryCounts holds the latest count for each set of patterns that admins are limited to.
type expiryCounts struct {
	mu     sync.Mutex
	latest map[string]*expiryCount
}

func (c *expiryCount) finished() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

// hostFindings returns nil counts if there are none yet.
func (a *Authority) hostFindings(ctx context.Context, c Caller) (*pb.HostExpiry, []*pb.HealthFinding) {
	count, previous := a.beginExpiryCount(ctx, c)
	select {
	case <-count.done:
	case <-ctx.Done():
	case <-time.After(countWait):
	}
	if !count.finished() {
		count = previous
	}
	switch {
	case count == nil:
		return nil, []*pb.HealthFinding{uncountedCheck.Foundf("hosts", "the ends of their certificates are still being counted")}
	case count.err != nil:
		return nil, []*pb.HealthFinding{uncountedCheck.Foundf("hosts", "the ends of their certificates cannot be counted: %w", count.err)}
	}
	var findings []*pb.HealthFinding
	if n := count.counts.GetEnded(); n > 0 {
		findings = append(findings, endedCheck.Foundf("hosts", "certificates have ended, so these hosts are locked out: %d, such as %s", n, display.Names(count.ended)))
	}
	if n := count.counts.GetEnding(); n > 0 {
		findings = append(findings, endingCheck.Foundf("hosts", "certificates end within three weeks: %d, such as %s", n, display.Names(count.ending)))
	}
	if n := count.postdatedCount; n > 0 {
		findings = append(findings, postdatedCheck.Foundf("hosts", "certificates were signed while the clock was ahead and are not valid yet, so these hosts are locked out: %d, such as %s", n, display.Names(count.postdated)))
	}
	return count.counts, findings
}

// beginExpiryCount returns a count that is fresh or under way, and the one before it.
func (a *Authority) beginExpiryCount(ctx context.Context, c Caller) (latest, previous *expiryCount) {
	a.expiryCounts.mu.Lock()
	defer a.expiryCounts.mu.Unlock()
	key := strings.Join(c.Grant.GetPatterns(), "\n")
	last := a.expiryCounts.latest[key]
	if last != nil && (!last.finished() || time.Now().Before(last.staleAt)) {
		return last, last.previous
	}
	if last != nil {
		last.previous = nil
	}
	next := &expiryCount{done: make(chan struct{}), counts: &pb.HostExpiry{}, previous: last}
	if a.expiryCounts.latest == nil {
		a.expiryCounts.latest = map[string]*expiryCount{}
	}
	a.expiryCounts.latest[key] = next
	go func() {
		defer close(next.done)
		defer errkind.Recover(&next.err)
		began := time.Now()
		next.err = next.take(context.WithoutCancel(ctx), a, c)
		// A quick count is not worth reusing, least of all when a busy machine only made it look slow.
		if took := time.Since(began); took > countWait/4 {
			next.staleAt = began.Add(countRest * took)
		}
	}()
	return next, last
}

func (c *expiryCount) take(ctx context.Context, a *Authority, caller Caller) error {
	now, believed := a.now(), a.clock.Failure() == nil
	add := func(count *uint64, names *[]string, name string) {
		if *count++; *count <= maxNamed {
			*names = append(*names, name)
		}
	}
	return a.eachHostEnd(ctx, caller, func(name string, start, end time.Time) {
		switch {
		case now.After(end):
			add(&c.counts.Ended, &c.ended, name)
		case believed && now.Before(start):
			add(&c.postdatedCount, &c.postdated, name)
		case end.Sub(now) < expiryHorizon:
			add(&c.counts.Ending, &c.ending, name)
		}
	})
}

// eachHostEnd visits the signed hosts that the caller covers. A certificate that cannot be read ends at the zero time.
func (a *Authority) eachHostEnd(ctx context.Context, c Caller, visit func(name string, start, end time.Time)) error {
	signed := state.Range{States: []pb.State{pb.State_STATE_SIGNED}, Limit: listPage}
	return eachPage(ctx, a.db, signed, (*state.View).Hosts, (*pb.Host).GetName, c.Covers, func(hosts []*pb.Host) error {
		for _, host := range hosts {
			end, ok := skim.NotAfter(host.GetCertificate())
			if !ok {
				end = time.Time{}
			}
			start, _ := skim.NotBefore(host.GetCertificate())
			visit(host.GetName(), start, end)
		}
		return ctx.Err()
	})
}
