package console

import (
	"fmt"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

// fleet is the authority's status, with the sums that pages show.
type fleet struct{ *pb.StatusResponse }

func (f fleet) Signed() uint64 { return f.count(pb.State_STATE_SIGNED) }

func (f fleet) Accepted() uint64 { return f.count(pb.State_STATE_ACCEPTED) }

func (f fleet) count(state pb.State) (names uint64) {
	for _, count := range f.GetCounts() {
		if count.GetState() == state {
			names += count.GetNames()
		}
	}
	return names
}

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

// Lag is unknown for a frontend that has not said how far it has got since the authority started.
func (fleet) Lag(frontend *pb.FrontendStatus) string {
	if frontend.GetReport().GetRevision() == 0 {
		return "Unknown"
	}
	return number(frontend.GetLag())
}

// FrontendFindings are those whose subject is a frontend.
func (f fleet) FrontendFindings() []*pb.HealthFinding {
	return slices.DeleteFunc(slices.Clone(f.GetFindings()), func(found *pb.HealthFinding) bool {
		return !slices.ContainsFunc(f.GetFrontends(), func(frontend *pb.FrontendStatus) bool { return frontend.GetName() == found.GetSubject() })
	})
}

// IssuerName returns the name of a CA, or the start of its id once it has left the bundle.
func (f fleet) IssuerName(id string) string {
	if i := slices.IndexFunc(f.GetIssuers(), func(issuer *pb.IssuerStatus) bool { return issuer.GetId() == id }); i >= 0 {
		return f.GetIssuers()[i].GetSubject()
	}
	return fmt.Sprintf("%.8s", id)
}
