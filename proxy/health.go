package proxy

import (
	"context"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/notify"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/version"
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

// health sums up the replica and the components, for load balancers and for the authority.
type health struct {
	replica    *replica.Replica
	components []component
	changed    notify.Signal
}

func (h *health) Ready() bool {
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

// awaitReady reports false if ctx ended first.
func (h *health) awaitReady(ctx context.Context) bool {
	for {
		changed := h.Changed()
		if h.Ready() {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
}
