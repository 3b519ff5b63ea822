package proxy

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/block"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

const (
	// stopPatience and departTimeout together fit into the half minute that Kubernetes gives a pod to stop.
	stopPatience  = 10 * time.Second
	departTimeout = 15 * time.Second
	// departRetries is how long it tries again while no authority can be reached.
	departRetries = 3 * time.Second
	poolPoll      = 100 * time.Millisecond
)

// errOutOfPool ends a frontend that the authority no longer waits for.
var errOutOfPool = errors.New("this frontend is no longer in its pool, and has stopped serving")

// stoppable is something that can serve hosts without the frontend.
type stoppable interface {
	// CheckStopped says why it may still do so, once the frontend has stopped.
	CheckStopped(context.Context) error
}

// membership keeps a frontend of a pool to its side of the bargain: it serves only while the
// authority waits for it, and leaves only when nothing serves on. Outside a pool it does nothing.
type membership struct {
	worker.Env
	clock
	pooled      bool
	credentials *credentials
	replica     *replica.Replica
	beside      []stoppable
	// cut, in front mode, ends the connections that may no longer be served.
	cut func(context.Context)
	// salt is nil without a master.
	salt  block.SaltMirror
	heard atomic.Pointer[heardTime]
	// out is set once the frontend may serve no more. Every minion then counts as blocked.
	out atomic.Bool
}

// heardTime is what the authority's clock said, and when that arrived.
type heardTime struct{ said, at time.Time }

func inPool(config Config) bool { return durable.Exists(datadir.Dir(config.Dir).PoolMark()) }

// hasLeft reports whether a pool's credentials are good no more. While they last, only the authority can tell.
func hasLeft(ctx context.Context, config Config, conn *client.Client, now func() time.Time) bool {
	backoff := worker.Backoff{Max: maxRetryDelay}
	for first := true; now().Before(conn.Certificate().NotAfter); first = false {
		attempt, cancel := context.WithTimeout(ctx, callTimeout)
		_, err := pb.NewFrontendServiceClient(conn).GetHost(attempt, &pb.GetHostRequest{Name: peerid.MemberName(conn.Certificate())})
		cancel()
		switch kind := errkind.Of(err); {
		case err == nil || kind == errkind.NotFound:
			return false
		case kind == errkind.Unauthenticated && !errors.Is(err, client.ErrImpostor):
			return true
		case first && ctx.Err() == nil:
			config.Logger.Warn("a frontend of a pool serves only once the authority has answered; trying again", "cause", err)
		}
		if !flow.Sleep(ctx, backoff.Next()) {
			return false
		}
	}
	return true
}

// awaitInStep holds a pool's frontend back until its replica is current, and reports false if ctx ended
// first. The replica may be from before it last left, and lack revocations that are said to be in force.
func (m *membership) awaitInStep(ctx context.Context) bool {
	for m.pooled {
		changed := m.replica.LinkChanged()
		if m.replica.Link() == replica.Live {
			break
		}
		if !worker.Await(ctx, changed) {
			return false
		}
	}
	return true
}

func (m *membership) hearTime(said time.Time) { m.heard.Store(&heardTime{said, time.Now()}) }

// over says why the frontend may serve no more. The end of its certificate is judged by
// the authority's clock as well as its own, which may be behind, or be set back.
func (m *membership) over() error {
	if m == nil || !m.pooled {
		return nil
	}
	end, heard := m.credentials.held.Load().NotAfter, m.heard.Load()
	switch {
	case !m.now().Before(end), heard != nil && time.Since(heard.at) >= end.Sub(heard.said):
		return fmt.Errorf("%w, since its certificate ended at %s before it could be renewed", errOutOfPool, end.Format(time.RFC3339))
	case m.replica.Revoked():
		return fmt.Errorf("%w, since the authority refuses its certificate", errOutOfPool)
	default:
		return nil
	}
}

// watch fails once the frontend may serve no more, which stops it. Before that, it
// closes the frontend's ports, and shuts every minion out of a Salt master that may run on.
func (m *membership) watch(ctx context.Context, closePorts func()) error {
	for m.pooled && flow.Sleep(ctx, poolPoll) {
		if err := m.over(); err != nil {
			m.out.Store(true)
			closePorts()
			if m.cut != nil {
				m.cut(ctx)
			}
			if m.salt != nil && m.emptyMaster(ctx) {
				err = fmt.Errorf("%w; it has shut every minion out of its Salt master", err)
			}
			return err
		}
	}
	return nil
}

// emptyMaster has the mirror remove the accepted keys, and reports whether the master has cut those minions off.
func (m *membership) emptyMaster(ctx context.Context) bool {
	if m.replica.View(ctx, func(v *state.View) error {
		m.salt.Recheck(v.NamesIn(pb.State_STATE_ACCEPTED))
		return nil
	}) != nil {
		return false
	}
	return m.awaitBriefly(ctx, m.salt.Rechecked)
}

func (m *membership) awaitBriefly(ctx context.Context, holds func() bool) bool {
	for began := time.Now(); !holds(); {
		if time.Since(began) >= m.stopPatience || !flow.Sleep(ctx, poolPoll) {
			return false
		}
	}
	return true
}

// end follows the frontend's stop, for which failure is the cause unless it was asked for.
func (m *membership) end(ctx context.Context, failure error) error {
	ctx = context.WithoutCancel(ctx)
	switch {
	case errors.Is(failure, errOutOfPool):
		if remains := m.remains(ctx); remains != "" {
			return fmt.Errorf("%w; %s, and learns of no revocation although `fleetpki revoke` no longer waits for it: stop that now, or start this frontend again, which then joins anew", failure, remains)
		}
		return fmt.Errorf("%w; start it again, and it joins anew", failure)
	case failure == nil && m.pooled:
		m.leave(ctx)
	}
	return failure
}

// remains says what may serve on without the frontend, or is empty.
func (m *membership) remains(ctx context.Context) string {
	var causes []string
	for _, server := range m.beside {
		if err := server.CheckStopped(ctx); err != nil {
			causes = append(causes, err.Error())
		}
	}
	return strings.Join(causes, ", and ")
}

// leave tells the authority that it need wait no longer, if that is so. A stop succeeds either way.
func (m *membership) leave(ctx context.Context) {
	var remains string
	if m.awaitBriefly(ctx, func() bool {
		remains = m.remains(ctx)
		return remains == ""
	}) {
		err := m.depart(ctx)
		if err == nil {
			m.Logger.Info("left the pool")
			return
		}
		remains = "the authority did not confirm it: " + err.Error()
	}
	m.Logger.Warn("stopped without leaving the pool, so revocations wait for this frontend until its certificate ends",
		"cause", remains, "until", m.credentials.held.Load().NotAfter,
		"fix", "start it again; or stop its master and compiler, which learn of no revocation, and run `"+display.Shell("fleetpki", "clean", "--kind", "frontend", m.Name)+"`")
}

func (m *membership) depart(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, departTimeout)
	defer cancel()
	for began, backoff := time.Now(), (worker.Backoff{Max: time.Second}); ; {
		_, err := m.Authority.Depart(ctx, &pb.DepartRequest{})
		if errkind.Of(err) != errkind.Unavailable || time.Since(began) > departRetries || !flow.Sleep(ctx, backoff.Next()) {
			return err
		}
	}
}
