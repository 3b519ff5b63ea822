package replica

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

const (
	maxReconnectDelay = 2 * time.Second
	// refusedDelay paces attempts that only an operator can make succeed.
	refusedDelay = 10 * time.Second
)

// Run follows the authority until ctx ends. It fails only if a damaged replica
// cannot be moved out of the way.
func (r *Replica) Run(ctx context.Context) error {
	for {
		damage := r.followUntilDamaged(ctx)
		if ctx.Err() != nil {
			return nil //nolint:nilerr // A stop is no failure.
		}
		if err := r.setAside(damage); err != nil {
			return err
		}
	}
}

func (r *Replica) followUntilDamaged(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		select {
		case err := <-r.damage:
			cancel(err)
		case <-ctx.Done():
		}
	}()

	backoff, writeDelay := worker.Backoff{Max: maxReconnectDelay}, time.Duration(0)
	for {
		began := time.Now()
		followed, err := r.connect(ctx)
		restored := errkind.Of(err) == errkind.Conflict && r.Present()
		if restored {
			if err = r.changeEpoch(ctx, err); err == nil {
				continue
			}
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if state.IsDamage(err) && r.Present() {
			return err
		}
		if isWriteFailure(err) {
			writeDelay = r.awaitWritable(ctx, err, restored, writeDelay)
			continue
		}
		if followed && time.Since(began) > maxReconnectDelay {
			backoff.Reset()
		}
		delay := backoff.Next()
		kind := errkind.Of(err)
		if kind == errkind.Conflict || kind == errkind.Unauthenticated || kind == errkind.Forbidden {
			delay = worker.Jitter(refusedDelay)
		}
		// A stream also ends with a renewal, so only the next attempt shows an outage.
		if !followed || kind != errkind.Unavailable {
			r.link.failed(err)
		}
		if !flow.Sleep(ctx, delay) {
			return context.Cause(ctx)
		}
	}
}

// connect follows one stream to its end, and reports whether it applied anything from it.
func (r *Replica) connect(ctx context.Context) (followed bool, err error) {
	if !r.Present() {
		if err := r.rebuild(ctx); err != nil {
			return false, err
		}
	}
	head, err := state.Read(ctx, r.db, (*state.View).Head)
	if err != nil {
		return false, err
	}
	if head.Revision != r.Revision() {
		// A commit that failed was stored all the same.
		r.publish(ctx, Update{Revision: head.Revision, Reset: true})
	}
	held, err := state.Read(ctx, r.db, (*state.View).HeldCRLs)
	if err != nil {
		return false, err
	}
	stream, err := r.watch(ctx, head, &pb.WatchRequest{HeldCrls: held})
	if err != nil {
		return false, err
	}
	defer stream.close()
	var handing sync.WaitGroup
	defer handing.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for {
		changes, err := stream.applyNext(ctx, r.db)
		if err != nil {
			return followed, err
		}
		r.publish(ctx, Update{Revision: stream.revision, Changes: changes})
		if stream.revision >= stream.head {
			r.setWriteFailure(nil)
		}
		if db := r.db; !followed {
			handing.Go(func() { r.keepHandingOver(ctx, db) })
		}
		followed = true
		r.link.followed(stream.revision, stream.head)
	}
}

const (
	// reportGap lets a burst of changes share one report.
	reportGap = 20 * time.Millisecond
	// heartbeat keeps the authority's idea of this frontend's clock fresh.
	heartbeat = time.Minute
	// maxCRLBytes is enough for a few million entries.
	maxCRLBytes = 128 << 20
)

// stream is one Watch call: the log comes down, and reports go up.
type stream struct {
	call  pb.FrontendService_WatchClient
	close func()
	// revision is the last entry applied, and head the last that the authority has.
	revision, head uint64
}

func (r *Replica) watch(ctx context.Context, after store.Position, first *pb.WatchRequest) (*stream, error) {
	ctx, cancel := context.WithCancel(ctx)
	call, err := r.opts.Authority.Watch(ctx)
	if err != nil {
		cancel()
		return nil, err
	}
	var sender sync.WaitGroup
	first.After = &pb.Position{Revision: after.Revision, Hash: after.Hash}
	sender.Go(func() { sendReports(ctx, call, r.opts.Reporter, first) })
	return &stream{call: call, revision: after.Revision, close: func() {
		cancel()
		sender.Wait()
	}}, nil
}

func sendReports(ctx context.Context, call pb.FrontendService_WatchClient, reporter Reporter, next *pb.WatchRequest) {
	var sent *pb.Report
	for quietUntil := time.Now(); ; {
		if wait := time.Until(quietUntil); wait > 0 && !flow.Sleep(ctx, wait) {
			return
		}
		changed := reporter.Changed()
		if report := reporter.Report(); !proto.Equal(report, sent) {
			next.Report = proto.CloneOf(report)
			next.Report.Time = timestamppb.Now()
			// The receiving side learns why a send failed.
			if call.Send(next) != nil {
				return
			}
			sent, next, quietUntil = report, &pb.WatchRequest{}, time.Now().Add(reportGap)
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

// receive returns the next message, with the pages of CRLs that came ahead of it.
func (s *stream) receive() (*pb.WatchResponse, error) {
	var pages [][]byte
	for size := 0; size <= maxCRLBytes; {
		message, err := s.call.Recv()
		if err != nil {
			return nil, err
		}
		if pages = append(pages, message.GetCrlPages()...); len(message.GetCrlPages()) == 0 || message.GetCrls() != nil {
			message.CrlPages = pages
			return message, nil
		}
		size += proto.Size(message)
	}
	return nil, fmt.Errorf("the authority sent more than %d MiB of CRLs", maxCRLBytes>>20)
}

// applyNext waits for the next message and commits it to db.
func (s *stream) applyNext(ctx context.Context, db *state.DB) ([]*pb.Change, error) {
	message, err := s.receive()
	if errors.Is(err, io.EOF) {
		return nil, errkind.Unavailable.Errorf("the authority ended the stream")
	}
	if err != nil {
		return nil, err
	}
	changes, err := db.Follow(ctx, message.GetEntries(), message.GetCrls(), message.GetCrlPages()...)
	if err != nil {
		return nil, err
	}
	s.revision += uint64(len(changes))
	s.head = message.GetHeadRevision()
	return changes, nil
}

// rebuild copies the authority's state under another name, and puts it in place
// only when it is whole: a mirror of half a copy would remove accepted keys.
func (r *Replica) rebuild(ctx context.Context) error {
	partial := r.partialPath()
	if err := r.copyTo(ctx, partial, nil); err != nil {
		return errors.Join(err, os.RemoveAll(partial))
	}
	if err := r.install(partial); err != nil {
		return err
	}
	if err := r.load(ctx); err != nil {
		return err
	}
	r.link.changed.Broadcast()
	return nil
}

func (r *Replica) partialPath() string { return r.path() + ".partial" }

func (r *Replica) install(partial string) error {
	if err := os.Rename(partial, r.path()); err != nil {
		return err
	}
	return durable.SyncDir(r.opts.Dir)
}

// copyTo puts a copy of the authority's state in place of whatever is at path.
// It fails with errOldEpoch if the authority is in one of the epochs that were left.
func (r *Replica) copyTo(ctx context.Context, path string, left []string) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	if err := durable.CheckSpace(r.opts.Dir, minSpace); err != nil {
		return err
	}
	// Asked first, so that attempts during an outage write nothing.
	snapshot, err := r.opts.Authority.Snapshot(ctx, &pb.SnapshotRequest{})
	if err != nil {
		return err
	}
	db, err := r.openFile(ctx, path)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, db.Close()) }()

	copied := &state.Copy{DB: db}
	first, last, err := loadPages(ctx, copied, snapshot, left)
	if err != nil {
		return err
	}
	start := store.Position{Revision: first.GetRevision(), Hash: first.GetHash()}
	if err := copied.Finish(ctx, start); err != nil {
		return err
	}
	// The pages were read at different times; the log between them evens that out.
	stream, err := r.watch(ctx, start, &pb.WatchRequest{HeldCrls: &pb.CRLSet{}})
	if err != nil {
		return err
	}
	defer stream.close()
	for stream.revision < last.GetRevision() || db.Trust() == nil {
		if _, err := stream.applyNext(ctx, db); err != nil {
			return err
		}
	}
	return nil
}

func loadPages(ctx context.Context, into *state.Copy, snapshot pb.FrontendService_SnapshotClient, left []string) (first, last *pb.Position, err error) {
	if err := rpc.EachPage(snapshot, func(page *pb.SnapshotResponse) error {
		if slices.Contains(left, page.GetEpochId()) {
			return errOldEpoch
		}
		if last = page.GetPosition(); first == nil {
			first = last
		}
		return into.Load(ctx, page.GetRecords())
	}); err != nil {
		return nil, nil, err
	}
	return first, last, nil
}
