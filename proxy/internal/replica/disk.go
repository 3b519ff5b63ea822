package replica

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
)

const (
	// After a failed write, the next attempt comes when space has been freed. Quotas do not
	// show as space, so one also comes after a delay, which is longer if it costs a snapshot.
	firstWriteDelay  = time.Second
	maxWriteDelay    = 8 * time.Second
	maxSnapshotDelay = 5 * time.Minute
	spacePoll        = 200 * time.Millisecond
	// minSpace is less than any copy needs.
	minSpace = 64 << 10

	probeFileName = "replica.probe"
)

var diskCheck = finding.Check{
	Code: "frontend-disk", Level: finding.Fault, Hold: finding.Blocks,
	Fix: "make room on the disk of its --dir, or mend that disk; it then catches up with the authority by itself",
}

// isWriteFailure reports whether this machine's disk is at fault. The authority's errors arrive as plain text.
func isWriteFailure(err error) bool {
	_, ofPath := errors.AsType[*fs.PathError](err)
	_, ofLink := errors.AsType[*os.LinkError](err)
	return errkind.Of(err) == errkind.Internal && (ofPath || ofLink || durable.IsFull(err) || errors.Is(err, store.ErrWrite))
}

// Unwritable reports whether the replica may lack changes that it has heard of and could not store.
func (r *Replica) Unwritable() bool { return r.writeFailure.Load() != nil }

// probeDisk stands in for the memory of a failed write, which a full disk cannot keep across a restart.
// It writes as much as a revocation would, since neither a quota nor a limit on files shows as space.
func (r *Replica) probeDisk(ctx context.Context) {
	if !r.Present() {
		return
	}
	path := filepath.Join(r.opts.Dir, probeFileName)
	err := durable.WriteFile(path, make([]byte, minSpace+r.Trust().CRLs.Size()), 0o600)
	if err == nil {
		err = errors.Join(os.Remove(path), r.db.ProbeWrite(ctx))
	}
	if isWriteFailure(err) {
		r.setWriteFailure(err)
	}
}

// setWriteFailure is given nil once the replica has caught up.
func (r *Replica) setWriteFailure(err error) {
	if err == nil && !r.Unwritable() {
		return
	}
	var problem *pb.Problem
	if err != nil {
		problem = diskCheck.Problem(pb.ProblemKind_PROBLEM_KIND_DISK, errkind.WithFix(diskCheck.Fix, "it cannot store what the authority sends, so it is not ready: %w", err))
	}
	if old := r.writeFailure.Swap(problem); err == nil {
		r.opts.Logger.Info("the replica can be written again")
	} else if old == nil {
		r.opts.Logger.Error("cannot store what the authority sends, so this frontend is not ready", "cause", err, "fix", diskCheck.Fix)
	}
	r.opts.OnChange()
}

// awaitWritable reports a failed write and waits until it is worth another attempt. It takes the last delay, and returns this one.
// restored means that the write was of a restored authority's state. That has another log, so this replica's revision is not reported to it.
func (r *Replica) awaitWritable(ctx context.Context, failure error, restored bool, last time.Duration) time.Duration {
	delay, limit := firstWriteDelay, maxWriteDelay
	if restored || !r.Present() {
		limit = maxSnapshotDelay
	}
	if r.Unwritable() {
		delay = min(max(2*last, delay), limit)
	}
	r.changing.Store(restored)
	defer r.changing.Store(false)
	r.link.stall()
	r.setWriteFailure(failure)
	r.awaitSpace(ctx, delay)
	return delay
}

// awaitSpace waits for delay, or until markedly more space is free than now. Meanwhile it keeps
// a stream open that only reports, or the authority would take this frontend for stopped.
func (r *Replica) awaitSpace(ctx context.Context, delay time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, delay)
	defer cancel()
	var reporting sync.WaitGroup
	defer reporting.Wait()
	reporting.Go(func() { r.reportOnly(ctx) })
	for had := durable.FreeSpace(r.opts.Dir); flow.Sleep(ctx, spacePoll); {
		if durable.FreeSpace(r.opts.Dir)-had > had/8+minSpace {
			cancel()
		}
	}
}

func (r *Replica) reportOnly(ctx context.Context) {
	var head store.Position
	if r.Present() && !r.changing.Load() {
		// If the replica cannot be read, the report says as little.
		head, _ = state.Read(ctx, r.db, (*state.View).Head)
	}
	for ok := true; ok; ok = flow.Sleep(ctx, maxReconnectDelay) {
		stream, err := r.watch(ctx, head, &pb.WatchRequest{ReportsOnly: true})
		if err != nil {
			continue
		}
		// Each stream may be to an authority that has been restored anew.
		var handing sync.WaitGroup
		handing.Go(func() { r.keepHandingOverCRLs(stream.call.Context()) })
		for err == nil {
			_, err = stream.call.Recv()
		}
		stream.close()
		handing.Wait()
	}
}

const checksumKey = "meta/checksum"

// checksum is the XOR of a hash of each entry, so that a write updates it without
// reading the others. It shows accidents, not attacks.
type checksum [sha256.Size]byte

// toggle adds an entry, or takes it out again. A nil value is no entry.
func (c *checksum) toggle(key string, value []byte) {
	if value == nil {
		return
	}
	// A first sync hashes millions of entries, and nearly all fit on the stack.
	text := strconv.AppendInt(make([]byte, 0, 2048), int64(len(key)), 10)
	sum := sha256.Sum256(append(append(append(text, ' '), key...), value...))
	subtle.XORBytes(c[:], c[:], sum[:])
}

func storedChecksum(r store.Reader) (sum checksum) {
	copy(sum[:], r.Get(checksumKey))
	return sum
}

// checksummed keeps a checksum of all that a backend holds. bbolt has none, and a
// record with a flipped bit mostly still decodes: it would be served for good.
type checksummed struct{ store.Backend }

// withChecksum takes over backend, which it closes unless it matches its checksum.
func withChecksum(ctx context.Context, backend store.Backend) (store.Backend, error) {
	if err := backend.View(ctx, verifyChecksum); err != nil {
		return nil, errors.Join(err, backend.Close())
	}
	return checksummed{backend}, nil
}

func verifyChecksum(r store.Reader) error {
	var sum checksum
	previous := ""
	for key, value := range r.Scan("", "") {
		// A scan does not read the keys of the inner pages, which lookups rely on.
		if key <= previous || !bytes.Equal(r.Get(key), value) {
			return fmt.Errorf("%w: its keys are out of order", bolt.ErrDamaged)
		}
		if previous = key; key != checksumKey {
			sum.toggle(key, value)
		}
	}
	if sum != storedChecksum(r) {
		return fmt.Errorf("%w: it does not match its checksum", bolt.ErrDamaged)
	}
	return nil
}

func (c checksummed) Update(ctx context.Context, fn func(store.Writer) error) error {
	return c.Backend.Update(ctx, func(w store.Writer) error {
		before := storedChecksum(w)
		summing := &summingWriter{w, before}
		err := fn(summing)
		if err == nil && summing.sum != before {
			w.Put(checksumKey, summing.sum[:])
		}
		return err
	})
}

type summingWriter struct {
	store.Writer
	sum checksum
}

func (w *summingWriter) Put(key string, value []byte) {
	w.sum.toggle(key, w.Get(key))
	w.sum.toggle(key, value)
	w.Writer.Put(key, value)
}

func (w *summingWriter) Delete(key string) {
	w.sum.toggle(key, w.Get(key))
	w.Writer.Delete(key)
}
