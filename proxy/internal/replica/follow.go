package replica

import (
	"context"
	"sync"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/retry"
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

	backoff, writeDelay := retry.Backoff{Max: maxReconnectDelay}, time.Duration(0)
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
		if isDamage(err) && r.Present() {
			return err
		}
		if isWriteFailure(err) {
			writeDelay = r.outwait(ctx, err, restored, writeDelay)
			continue
		}
		if followed && time.Since(began) > maxReconnectDelay {
			backoff.Reset()
		}
		delay := backoff.Next()
		kind := errkind.Of(err)
		if kind == errkind.Conflict || kind == errkind.Unauthenticated || kind == errkind.Forbidden {
			delay = retry.Jitter(refusedDelay)
		}
		// A stream also ends with a renewal, so only the next attempt shows an outage.
		if !followed || kind != errkind.Unavailable {
			r.link.failed(err)
		}
		if !retry.Sleep(ctx, delay) {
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
	stream, err := r.watch(ctx, head, false)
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
