package authority

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/catalog"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/feed"
	"github.com/fleetpki/fleetpki/internal/authority/hierarchy"
	"github.com/fleetpki/fleetpki/internal/authority/saltmaster"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/version"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/skim"
)

// Status describes the authority, its CAs and its frontends.
func (a *Authority) Status(ctx context.Context, c Caller) (*pb.StatusResponse, error) {
	if err := c.RequireReader(); err != nil {
		return nil, err
	}
	a.feed.AwaitRedials(ctx)
	a.disk.Probe(ctx)
	trust := a.Trust()
	reply := &pb.StatusResponse{
		Caller: c.Grant, Version: version.String(), Time: timestamppb.New(a.now()),
		RootFingerprint: trust.RootFingerprint(), Issuers: hierarchy.IssuerStatuses(trust), Warnings: a.settings().Warnings(),
	}
	reply.Warnings = append(reply.Warnings, hierarchy.ExpiryWarnings(trust, a.now())...)
	counted, findings := a.hostFindings(ctx, c)
	reply.HostExpiry = counted
	err := a.db.View(ctx, func(v *state.View) error {
		reply.Revision, reply.Frontends = v.Head().Revision, a.feed.Statuses(v)
		reply.Warnings = append(reply.Warnings, a.recovery.Warnings(v, func(kind pb.Kind, name string) bool { return mayReach(c, kind, name) == nil })...)
		if c.Limited() {
			hideDrift(reply.GetFrontends())
		} else {
			reply.Counts = counts(v)
		}
		reply.Findings = slices.Concat(warningFindings(reply.GetWarnings()), a.ca.Findings(v, trust), saltmaster.Findings(v),
			a.ownFindings(), a.cluster.Findings(v), a.feed.Findings(v, reply), findings)
		return nil
	})
	finding.Sort(reply.GetFindings())
	return reply, err
}

// OwnStatus is Status for the monitoring of this process.
func (a *Authority) OwnStatus(ctx context.Context) (_ *pb.StatusResponse, err error) {
	// A scrape collects on a goroutine of its own, where a panic would end the process.
	defer errkind.Recover(&err)
	if a.Trust() == nil {
		return nil, errkind.Unavailable.Errorf("the store cannot be reached")
	}
	return a.Status(ctx, Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN}})
}

// Ready reports whether this authority reaches its store, believes its clock, can be verified, and can
// sign for each CA that has hosts. A CA that has only been published has none, so its key may still be on its way.
func (a *Authority) Ready(ctx context.Context) bool {
	trust, err := a.db.CurrentTrust(ctx)
	if err != nil || trust == nil || a.clock.Failure() != nil {
		return false
	}
	for _, issuer := range hierarchy.InUse(trust) {
		if !slices.Contains(a.signer.SignsFor(), ca.IssuerID(issuer)) {
			return false
		}
	}
	return !slices.Contains(a.listener.ServesUnder(), "")
}

// hideDrift words anew the problems that name a host, which may be outside a limited admin's patterns.
func hideDrift(frontends []*pb.FrontendStatus) {
	for _, frontend := range frontends {
		if report := frontend.GetReport(); report != nil {
			report.Blocked = nil
		}
		for _, problem := range frontend.GetReport().GetProblems() {
			if found := problem.GetFinding(); problem.GetKind() == pb.ProblemKind_PROBLEM_KIND_DRIFT {
				found.Cause, found.Fix = "a file there was set aside or put back", "ask an admin without limits, who sees which"
				problem.Text = finding.Text(found)
			} else if problem.GetKind() == pb.ProblemKind_PROBLEM_KIND_BLOCK {
				found.Cause, found.Fix = "hosts are blocked there", "ask an admin without limits, who sees which"
				problem.Text = finding.Text(found)
			}
		}
	}
}

func counts(v *state.View) []*pb.Count {
	var all []*pb.Count
	for _, kind := range hostKinds(pb.Kind_KIND_UNSPECIFIED) {
		for _, s := range statesOfKind[kind] {
			all = append(all, &pb.Count{Kind: kind, State: s, Names: v.Count(s)})
		}
	}
	return all
}

// findingSources are the parts of this process, other than the authority, that can have findings.
type findingSources struct {
	mu      sync.Mutex
	sources []func() []*pb.HealthFinding
}

// AddFindings puts what source returns into every status, and tells the other
// authorities of it. The function is called often, so it must not block.
func (a *Authority) AddFindings(source func() []*pb.HealthFinding) {
	a.outside.mu.Lock()
	defer a.outside.mu.Unlock()
	a.outside.sources = append(a.outside.sources, source)
}

// ownFindings are those about this process, which the other authorities of a database cannot see for themselves.
func (a *Authority) ownFindings() []*pb.HealthFinding {
	findings := slices.Concat(a.listener.Findings(), a.disk.Findings(), a.clock.Findings(), a.cluster.DatabaseFindings(), a.signer.Findings(), a.pointFindings())
	a.outside.mu.Lock()
	defer a.outside.mu.Unlock()
	for _, source := range a.outside.sources {
		findings = append(findings, source()...)
	}
	for i, found := range findings {
		findings[i] = proto.CloneOf(found)
	}
	return findings
}

func warningFindings(warnings []*pb.Warning) (findings []*pb.HealthFinding) {
	for _, w := range warnings {
		findings = append(findings, warningChecks[w.GetKind()].Found(commit.OwnSubject, errkind.WithFix(w.GetFix(), "%s", w.GetCause())))
	}
	return findings
}

var warningChecks = map[pb.WarningKind]finding.Check{
	pb.WarningKind_WARNING_KIND_AUTOSIGN_ALL: {Code: "autosign-all", Level: finding.Warning},
	pb.WarningKind_WARNING_KIND_POLICY_FILE:  {Code: "policy-file", Level: finding.Fault},
	pb.WarningKind_WARNING_KIND_CA_EXPIRY:    {Code: "ca-expiry", Level: finding.Fault},
	pb.WarningKind_WARNING_KIND_CRL_EXPIRY:   {Code: "crl-expiry", Level: finding.Fault},
	pb.WarningKind_WARNING_KIND_LOSS:         {Code: "restore-loss", Level: finding.Fault},
}

// CountExpiries counts the signed hosts that the caller covers, by the month in
// which their latest certificates end. One that cannot be read counts as expired.
func (a *Authority) CountExpiries(ctx context.Context, c Caller) (*pb.CountExpiriesResponse, error) {
	if err := c.RequireReader(); err != nil {
		return nil, err
	}
	return a.catalog.CountExpiries(ctx, a.readerOf(c))
}

const (
	// A count reads every signed host, so it is reused for countRest times what it
	// took. Status is then exact in a small fleet, and cheap beside a million hosts.
	countRest = 20
	// countWait is how long Status waits for a count, which then goes on without it.
	countWait = 2 * time.Second
	maxNamed  = 10
	hostsFix  = "`fleetpki list --expiring 21d` shows them; `fleetpki clean NAME` those that are gone, and run `fleetpki renew puppet` on the others; " +
		"where that is refused, enrol the host again with `fleetpki token create --role agent --name NAME --replace`"
)

var (
	endingCheck    = finding.Check{Code: "host-expiry", Level: finding.Fault, Fix: hostsFix}
	endedCheck     = finding.Check{Code: "host-expired", Level: finding.Fault, Fix: hostsFix}
	postdatedCheck = finding.Check{Code: "host-postdated", Level: finding.Fault, Fix: "`fleetpki clean NAME` each, remove its certificate from the host, and enrol it again"}
	uncountedCheck = finding.Check{Code: "host-expiry", Level: finding.Unknown, Fix: "ask again in a minute; if it stays so, read the authority's log"}
)

// someHosts counts hosts, and keeps the names of the first few.
type someHosts struct {
	count uint64
	first []string
}

func (s *someHosts) add(name string) {
	if s.count++; s.count <= maxNamed {
		s.first = append(s.first, name)
	}
}

// expiryCount is one count of the hosts whose certificates end soon, or have ended.
type expiryCount struct {
	// postdated are those whose certificates have yet to begin.
	ending, ended, postdated someHosts
	holders                  crlHolders
	err                      error
	staleAt                  time.Time
}

// hostFindings returns nil counts if there are none yet.
func (a *Authority) hostFindings(ctx context.Context, c Caller) (*pb.HostExpiry, []*pb.HealthFinding) {
	count := a.countExpiring(ctx, c)
	switch {
	case count == nil:
		return nil, []*pb.HealthFinding{uncountedCheck.Foundf("hosts", "the ends of their certificates are still being counted")}
	case count.err != nil:
		return nil, []*pb.HealthFinding{uncountedCheck.Foundf("hosts", "the ends of their certificates cannot be counted: %w", count.err)}
	}
	var findings []*pb.HealthFinding
	if n := count.ended.count; n > 0 {
		findings = append(findings, endedCheck.Foundf("hosts", "certificates have ended, so these hosts are locked out: %d, such as %s", n, display.Names(count.ended.first)))
	}
	if n := count.ending.count; n > 0 {
		findings = append(findings, endingCheck.Foundf("hosts", "certificates end within three weeks: %d, such as %s", n, display.Names(count.ending.first)))
	}
	if n := count.postdated.count; n > 0 {
		findings = append(findings, postdatedCheck.Foundf("hosts", "certificates were signed while the clock was ahead and are not valid yet, so these hosts are locked out: %d, such as %s", n, display.Names(count.postdated.first)))
	}
	return &pb.HostExpiry{Ending: count.ending.count, Ended: count.ended.count}, append(findings, count.holders.findings()...)
}

// expiryCounts are kept for each set of patterns that admins are limited to.
type expiryCounts struct {
	counting singleflight.Group
	latest   sync.Map
}

// countExpiring returns a fresh count, or if that takes too long the one before, which may be nil.
func (a *Authority) countExpiring(ctx context.Context, c Caller) *expiryCount {
	key := strings.Join(c.Grant.GetPatterns(), "\n")
	kept, _ := a.expiryCounts.latest.Load(key)
	last, _ := kept.(*expiryCount)
	if last != nil && time.Now().Before(last.staleAt) {
		return last
	}
	select {
	case result := <-a.expiryCounts.counting.DoChan(key, func() (any, error) {
		next, began := &expiryCount{}, time.Now()
		next.err = next.take(context.WithoutCancel(ctx), a, c)
		// A quick count is not worth reusing, least of all when a busy machine only made it look slow.
		if took := time.Since(began); took > countWait/4 {
			next.staleAt = began.Add(countRest * took)
		}
		a.expiryCounts.latest.Store(key, next)
		return next, nil
	}):
		return result.Val.(*expiryCount)
	case <-ctx.Done():
	case <-time.After(countWait):
	}
	return last
}

func (c *expiryCount) take(ctx context.Context, a *Authority, caller Caller) (err error) {
	// This runs on a goroutine of its own, where a panic would end the process.
	defer errkind.Recover(&err)
	now, believed := a.now(), a.clock.Failure() == nil
	if err := c.holders.count(ctx, a, caller); err != nil {
		return err
	}
	return a.eachHostEnd(ctx, caller, now.Add(feed.ExpiryHorizon), func(name string, start, end time.Time) {
		switch {
		case now.After(end):
			c.ended.add(name)
		case believed && now.Before(start):
			c.postdated.add(name)
		case end.Sub(now) < feed.ExpiryHorizon && !a.endsAsPlanned(ctx, name, end.Sub(now)):
			c.ending.add(name)
		}
	})
}

// endsAsPlanned is true of a host to which a rule or a token gave short certificates, while it has a third of one left.
// It renews by half of that time, so until then an end within the horizon is no sign of trouble.
func (a *Authority) endsAsPlanned(ctx context.Context, name string, left time.Duration) bool {
	ttl, err := state.Read(ctx, a.db, func(v *state.View) time.Duration {
		return v.ServedIssuance(v.Host(name)).GetTerms().GetCertTtl().AsDuration()
	})
	return err == nil && ttl > 0 && left > ttl/3
}

// eachHostEnd visits the signed hosts that the caller covers, and may leave out those that are valid from now until a time.
// A certificate that cannot be read ends at the zero time.
func (a *Authority) eachHostEnd(ctx context.Context, c Caller, until time.Time, visit func(name string, start, end time.Time)) error {
	if spans, err := a.catalog.Irregular(ctx, a.readerOf(c), until); !errors.Is(err, catalog.ErrUnread) {
		for _, span := range spans {
			visit(span.Name, span.Start, span.End)
		}
		return err
	}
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
