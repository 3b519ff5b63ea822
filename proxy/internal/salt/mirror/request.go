package mirror

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

// requestTimeout allows for the authority's roll call of the other masters.
const requestTimeout = 40 * time.Second

// Request passes on what the master's automation asks for, and returns once the key files show what came of it.
func (m *Mirror) Request(ctx context.Context, requests []*pb.KeyRequest) ([]*pb.KeyResult, error) {
	outside := func(r *pb.KeyRequest) bool { return !m.opts.Scope.Has(r.GetId()) }
	results, revision, err := m.ask(ctx, slices.DeleteFunc(slices.Clone(requests), outside), requestTimeout)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, offerTimeout)
	defer cancel()
	if !m.reflected.await(ctx, revision) {
		return nil, errkind.Unavailable.Errorf("the authority has answered, but this master's key files do not show that yet; `fleetpki status` says why")
	}
	for i, r := range requests {
		if outside(r) {
			results = slices.Insert(results, i, &pb.KeyResult{Refusal: "the id is outside this frontend's --salt-keys; ask on its own master, or add it there"})
		}
	}
	return results, nil
}

// Settle returns once the replica has every key that the master held for a decision when it was called.
func (m *Mirror) Settle(ctx context.Context) error {
	round := m.offersDue.Add(1)
	m.offered.signal()
	limited, cancel := context.WithTimeout(ctx, offerTimeout)
	defer cancel()
	if !m.offersDone.await(limited, round) {
		return errkind.Unavailable.Errorf("the frontend has yet to offer this master's new keys; `fleetpki status` says why")
	}
	// The answer to no request tells how far the log has got, or why the authority cannot be asked.
	_, err := m.Request(ctx, nil)
	return err
}

// firstBatch returns as many keys as one call to the authority takes.
func firstBatch[T any](keys []T, size func(T) int) []T {
	batch, total := keys[:min(len(keys), batchSize)], 0
	if i := slices.IndexFunc(batch, func(key T) bool { total += size(key); return total > maxOfferBytes }); i > 0 {
		return batch[:i]
	}
	return batch
}

// ask makes one call for each batch, and at least one.
func (m *Mirror) ask(ctx context.Context, requests []*pb.KeyRequest, timeout time.Duration) (results []*pb.KeyResult, revision uint64, err error) {
	for first := true; first || len(requests) > 0; first = false {
		batch := firstBatch(requests, func(r *pb.KeyRequest) int { return len(r.GetPublicKey()) })
		limited, cancel := context.WithTimeout(ctx, timeout)
		reply, err := m.opts.Authority.RequestKeys(limited, &pb.RequestKeysRequest{Requests: batch})
		cancel()
		if err != nil {
			return results, revision, err
		}
		if len(reply.GetResults()) != len(batch) {
			return results, revision, fmt.Errorf("the authority answered %d requests of %d", len(reply.GetResults()), len(batch))
		}
		results, revision, requests = append(results, reply.GetResults()...), reply.GetRevision(), requests[len(batch):]
	}
	return results, revision, nil
}

// progress is a number that others can wait for.
type progress struct {
	mu      sync.Mutex
	value   uint64
	changed flow.Signal
}

func (p *progress) get() uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.value
}

func (p *progress) set(value uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.value = value
	p.changed.Broadcast()
}

// await reports false if ctx ended before the number was reached.
func (p *progress) await(ctx context.Context, value uint64) bool {
	for {
		if changed := p.changed.Next(); p.get() >= value {
			return true
		} else if !worker.Await(ctx, changed) {
			return false
		}
	}
}
