package console

import (
	"context"
	"net/url"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

// fleet is the authority's status, with the sums that pages show.
type fleet struct{ *pb.StatusResponse }

func (f fleet) Waiting() uint64 { return f.count(waitingStates...) }

func (f fleet) Signed() uint64 { return f.count(pb.State_STATE_SIGNED) }

func (f fleet) Accepted() uint64 { return f.count(pb.State_STATE_ACCEPTED) }

func (f fleet) count(states ...pb.State) (names uint64) {
	for _, count := range f.GetCounts() {
		if slices.Contains(states, count.GetState()) {
			names += count.GetNames()
		}
	}
	return names
}

// Examined is false for an authority of an earlier release, whose empty list of findings says nothing.
func (f fleet) Examined() bool { return finding.Listed(f.StatusResponse) }

// standing is a frontend's state in a word, and the class that colours it.
type standing struct{ Word, Tone string }

var inStep = standing{"In step", "good"}

// Standing is inStep only for a frontend that is connected, has no lag, and is the subject of no finding.
func (f fleet) Standing(frontend *pb.FrontendStatus) standing {
	// The findings come worst first.
	i := slices.IndexFunc(f.GetFindings(), func(found *pb.HealthFinding) bool { return found.GetSubject() == frontend.GetName() })
	switch {
	case !frontend.GetConnected():
		return standing{"Not connected", "bad"}
	case frontend.GetLag() > 0:
		return standing{"Behind", "warn"}
	case !f.Examined():
		return standing{"Unknown", "warn"}
	case i < 0:
		return inStep
	case f.GetFindings()[i].GetLevel() == finding.Fault:
		return standing{"Has a fault", "bad"}
	case f.GetFindings()[i].GetLevel() == finding.Warning:
		return standing{"Has a warning", "warn"}
	default:
		return standing{"Unknown", "warn"}
	}
}

// InStep counts the frontends that are.
func (f fleet) InStep() (n int) {
	for _, frontend := range f.GetFrontends() {
		if f.Standing(frontend) == inStep {
			n++
		}
	}
	return n
}

// frontends needs only the status, which every view has.
func frontends(_ context.Context, _ url.Values, v *view) error {
	v.Title = "Frontends"
	return nil
}
