package rpc

import (
	"context"
	"errors"
	"io"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// MaxTargets is the most names that one decision takes, which bounds its log entry.
const MaxTargets = 1000

// Stream is the receiving end of a call that answers in pages.
type Stream[Page any] interface {
	Recv() (Page, error)
}

// EachPage visits the pages as they arrive, and returns nil only if the stream came
// to its proper end. If visit may fail, cancel the call afterwards to free it.
func EachPage[Page any](stream Stream[Page], visit func(Page) error) error {
	for {
		page, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if err := visit(page); err != nil {
			return err
		}
	}
}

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
