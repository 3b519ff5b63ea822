package proxy

import (
	"context"
	"errors"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/base/version"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
)

// component keeps something on this machine in step with the replica. It is
// given a function to call whenever Ready or Amend would give another answer.
type component interface {
	// Run works until ctx ends. An error stops the frontend.
	Run(ctx context.Context) error
	// Observe hears of each update, perhaps before Run starts. It must not block.
	Observe(replica.Update)
	// Ready reports whether its first round of work is done.
	Ready() bool
	// Amend adds its problems to a report, and holds back what it has yet to enforce.
	Amend(*pb.Report)
}

var (
	linkCheck     = finding.Check{Code: "frontend-connection", Level: finding.Fault}
	clockCheck    = finding.Check{Code: "frontend-clock", Level: finding.Fault}
	startingCheck = finding.Check{Code: "frontend-starting", Level: finding.Unknown, Fix: "ask again in a moment; if it stays so, read its log"}
)

// health sums up the replica and the components, for load balancers and for the authority.
type health struct {
	name       string
	replica    *replica.Replica
	components []component
	changed    flow.Signal
}

// Ready reports whether this process can serve. An outage of the authority, a master or
// a compiler does not end that. Being revoked does, and so does a disk or a clock that keeps it
// from following, since the replica then stays as it is while the fleet moves on.
func (h *health) Ready() bool { return h.started() && !h.replica.Disowned() && !h.stuck() }

func (h *health) stuck() bool { return h.replica.Unwritable() || h.replica.ClockFailure() != nil }

func (h *health) started() bool {
	return h.replica.Present() && !slices.ContainsFunc(h.components, func(c component) bool { return !c.Ready() })
}

// LinkUp reports whether the authority's log is being followed.
func (h *health) LinkUp() bool { return h.replica.Link().Up() }

func (h *health) Changed() <-chan struct{} { return h.changed.Next() }

func (h *health) Report() *pb.Report {
	report := &pb.Report{Revision: h.replica.Revision(), Version: version.String()}
	if trust := h.replica.Trust(); trust != nil {
		report.CrlGeneration, report.BundleDigest, report.CrlsDigest = trust.Generation, trust.Bundle.Digest(), trust.CRLs.Digest()
	}
	// A replica that cannot be read has no digest, and so differs from the authority.
	_ = h.replica.View(context.Background(), func(v *state.View) error {
		report.KeysDigest = v.KeysDigest()
		return nil
	})
	for _, c := range h.components {
		c.Amend(report)
	}
	h.replica.Amend(report)
	return report
}

// Own adds to the report what the authority would find out by itself, if it were there to be asked.
func (h *health) Own() *pb.OwnStatus {
	report := h.Report()
	own := &pb.OwnStatus{Name: h.name, Ready: h.Ready(), Connected: h.LinkUp(), Report: report}
	clockErr := h.replica.ClockFailure()
	if clockErr != nil {
		own.Findings = append(own.Findings, clockCheck.Found(h.name, clockErr))
	}
	if err := h.replica.LinkFailure(); err != nil {
		if !errors.Is(err, clockErr) {
			own.Findings = append(own.Findings, linkCheck.Found(h.name, err))
		}
	} else if (!h.started() || !h.LinkUp()) && !h.replica.Unwritable() {
		own.Findings = append(own.Findings, startingCheck.Foundf(h.name, "it is still starting"))
	}
	for _, problem := range report.GetProblems() {
		found := proto.CloneOf(problem.GetFinding())
		found.Subject = h.name
		own.Findings = append(own.Findings, found)
	}
	if trust := h.replica.Trust(); trust != nil && report.GetCrlGeneration() < trust.Generation {
		own.Findings = append(own.Findings, finding.Pending.Foundf(h.name, "the newest CRL that it holds is not yet in force on its compiler"))
	}
	if report.SaltRevision != nil && report.GetSaltRevision() < report.GetRevision() {
		own.Findings = append(own.Findings, finding.Pending.Foundf(h.name, "a decision that it holds is not yet in force on its Salt master"))
	}
	finding.Sort(own.GetFindings())
	return own
}

// awaitReady reports false if ctx ended first.
func (h *health) awaitReady(ctx context.Context) bool {
	for {
		changed := h.Changed()
		if h.started() && !h.stuck() {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
}
