package client

import (
	"context"
	"errors"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// probeTimeout is how long a silent authority keeps a caller from the next.
const probeTimeout = 3 * time.Second

// failover stays with one authority until that is unavailable. A connection that
// stands is not enough to go by, since an authority can lose its database or its keys.
type failover struct {
	authorities []*endpoint

	mu      sync.Mutex
	current int
	proven  bool
}

// choose returns the authority in use, or else the next that is ready. If none is,
// one that answers is still of use: it can read, and its status says what is wrong.
func (f *failover) choose(ctx context.Context) int {
	f.mu.Lock()
	first, proven := f.current, f.proven
	f.mu.Unlock()
	if proven || len(f.authorities) == 1 {
		return first
	}
	answering := -1
	for step := range f.authorities {
		i := (first + step) % len(f.authorities)
		probe, cancel := context.WithTimeout(ctx, probeTimeout)
		health, err := healthpb.NewHealthClient(f.authorities[i]).Check(probe, &healthpb.HealthCheckRequest{})
		cancel()
		switch {
		case ctx.Err() != nil:
			f.note(i, err)
			return first
		case f.note(i, err):
		case health.GetStatus() != healthpb.HealthCheckResponse_NOT_SERVING:
			return f.keep(i)
		case answering < 0:
			answering = i
		}
	}
	if answering >= 0 {
		return f.keep(answering)
	}
	return first
}

func (f *failover) keep(authority int) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.current, f.proven = authority, true
	return authority
}

// note reports whether err means that an authority is unavailable, and then moves on from it.
func (f *failover) note(authority int, err error) bool {
	if code := status.Code(err); code != codes.Unavailable && code != codes.DeadlineExceeded {
		return false
	}
	f.authorities[authority].redial()
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.current == authority {
		f.current, f.proven = (authority+1)%len(f.authorities), false
	}
	return true
}

// invoke repeats a call at another authority, as its caller would: a state that already holds is a success.
func (f *failover) invoke(ctx context.Context, method string, call func(*endpoint) error) error {
	chosen := f.choose(ctx)
	for left := len(f.authorities) - 1; ; left-- {
		err := call(f.authorities[chosen])
		if !f.note(chosen, err) || left == 0 || freesNames(method) || ctx.Err() != nil {
			return err
		}
		failed := chosen
		if chosen = f.choose(ctx); chosen == failed {
			return err
		}
	}
}

// freesNames reports a call that is not safe to repeat. If the first was stored, the
// second finds no such name and fails, or hits a host that has since taken it.
func freesNames(method string) bool {
	return method == pb.AdminService_Clean_FullMethodName || method == pb.AdminService_Reject_FullMethodName
}

// Close ends the connections.
func (f *failover) Close() (err error) {
	for _, authority := range f.authorities {
		err = errors.Join(err, authority.Close())
	}
	return err
}
