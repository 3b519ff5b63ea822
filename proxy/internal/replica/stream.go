package replica

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/proxy/internal/retry"
)

const (
	// reportGap lets a burst of changes share one report.
	reportGap = 20 * time.Millisecond
	// heartbeat keeps the authority's idea of this frontend's clock fresh.
	heartbeat = time.Minute
)

// stream is one Watch call: the log comes down, and reports go up.
type stream struct {
	call  pb.FrontendService_WatchClient
	close func()
	// revision is the last entry applied, and head the last that the authority has.
	revision, head uint64
}

func (r *Replica) watch(ctx context.Context, after store.Position, reportsOnly bool) (*stream, error) {
	ctx, cancel := context.WithCancel(ctx)
	call, err := r.opts.Upstream.Watch(ctx)
	if err != nil {
		cancel()
		return nil, err
	}
	var sender sync.WaitGroup
	sender.Go(func() {
		sendReports(ctx, call, r.opts.Reporter, &pb.WatchRequest{After: &pb.Position{Revision: after.Revision, Hash: after.Hash}, ReportsOnly: reportsOnly})
	})
	return &stream{call: call, revision: after.Revision, close: func() {
		cancel()
		sender.Wait()
	}}, nil
}

func sendReports(ctx context.Context, call pb.FrontendService_WatchClient, reporter Reporter, next *pb.WatchRequest) {
	var sent *pb.Report
	for {
		changed := reporter.Changed()
		if report := reporter.Report(); !proto.Equal(report, sent) {
			next.Report = proto.CloneOf(report)
			next.Report.Time = timestamppb.Now()
			// The receiving side learns why a send failed.
			if call.Send(next) != nil || !retry.Sleep(ctx, reportGap) {
				return
			}
			sent, next = report, &pb.WatchRequest{}
		}
		select {
		case <-changed:
		case <-time.After(heartbeat):
			sent = nil
		case <-ctx.Done():
			return
		}
	}
}

// applyNext waits for the next message and commits it to db.
func (s *stream) applyNext(ctx context.Context, db *state.DB) ([]*pb.Change, error) {
	message, err := s.call.Recv()
	if errors.Is(err, io.EOF) {
		return nil, errkind.Unavailable.Errorf("the authority ended the stream")
	}
	if err != nil {
		return nil, err
	}
	changes, err := db.Follow(ctx, message.GetEntries(), message.GetCrls())
	if err != nil {
		return nil, err
	}
	s.revision += uint64(len(changes))
	s.head = message.GetHeadRevision()
	return changes, nil
}
