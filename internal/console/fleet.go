package console

import (
	"context"
	"net/url"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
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

// InStep counts the frontends that are connected and have enforced every change.
func (f fleet) InStep() (n int) {
	for _, frontend := range f.GetFrontends() {
		if frontend.GetConnected() && frontend.GetLag() == 0 {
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
