package paging

import (
	"context"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// Decider makes one decision, about at most MaxTargets names.
type Decider func(context.Context, *pb.Selection) (*pb.Decision, error)

// Decide takes any number of targets to decide, a batch at a time, and passes
// on each outcome. If a batch fails, those before it stand.
func Decide(ctx context.Context, decide Decider, targets []*pb.Target, record func(*pb.Outcome)) error {
	for batch := range slices.Chunk(targets, MaxTargets) {
		decision, err := decide(ctx, &pb.Selection{Targets: batch})
		if err != nil {
			return err
		}
		for _, outcome := range decision.GetOutcomes() {
			record(outcome)
		}
	}
	return nil
}
