package replica

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state"
)

// How long after its start a frontend prefers waiting to acting on old state.
const (
	answerWait  = 3 * time.Second
	catchUpWait = 30 * time.Second
)

// Link is how a replica stands with the authority.
type Link int

// The states of the link.
const (
	connecting Link = iota // the first attempt is under way
	catchingUp
	Live
	Down // the authority is unreachable, or cannot be followed
)

// Up reports whether the authority's log is being followed.
func (l Link) Up() bool { return l == catchingUp || l == Live }

// link logs each change of state once, however many attempts an outage takes.
type link struct {
	logger  *slog.Logger
	dir     string
	started time.Time
	changed flow.Signal

	mu sync.Mutex
	linkStatus
}

type linkStatus struct {
	state Link
	// failure sums up why it is Down, and cause is the latest error.
	failure string
	cause   error
	// postdated means that the cause is a certificate from a wrong date, which only joining again replaces.
	postdated bool
	// revoked is set from when the true authority refuses this frontend until it is followed again.
	revoked bool
}

func (l *link) followed(revision, head uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.revoked = false
	next := catchingUp
	if revision >= head {
		next = Live
	}
	if l.state == Live || l.state == next {
		return
	}
	if l.state = next; next == Live {
		l.logger.Info("in step with the authority", "revision", revision)
	}
	l.changed.Broadcast()
}

func (l *link) failed(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	kind := errkind.Of(err)
	if kind == errkind.Unauthenticated && !errors.Is(err, client.ErrImpostor) {
		l.revoked = true
	}
	rejoin := fmt.Sprintf("remove %s, and start it with a new token from `fleetpki token create --replace`", filepath.Dir(datadir.Dir(l.dir).Certificate(pb.Role_ROLE_FRONTEND)))
	level, what, fix := slog.LevelError, "cannot follow the authority", "read the logs of this frontend and of the authority"
	switch kind {
	case errkind.Unavailable:
		level, what, fix = slog.LevelWarn, "the authority is unreachable", "start `fleetpki serve`, or its database, and see that this machine reaches the address of --authority"
	case errkind.Conflict:
		what = "the authority's history is not the one this frontend followed, so it is ignored"
		fix = fmt.Sprintf("give the authority its latest data back; or, to forget every later decision, revocations too, stop this frontend and move %s away", filepath.Join(l.dir, fileName))
	case errkind.Unauthenticated, errkind.Forbidden:
		what = "this frontend and the authority no longer trust each other"
		fix = "if the frontend was revoked, or is unknown after a restore, stop it, " + rejoin
		if cause, own := errkind.CauseAndFix(err); errors.Is(err, client.ErrEarlierCA) {
			err, fix = errors.New(cause), own
		}
	default:
	}
	l.postdated = false
	switch {
	case errors.Is(err, client.ErrOutOfDate):
		what, fix = "the authority's certificate does not hold by this machine's clock", fixClock
	case errors.Is(err, client.ErrPostdated):
		cause, _ := errkind.CauseAndFix(err)
		l.postdated = true
		level, what, fix, err = slog.LevelError, "this frontend's certificate is not valid yet", "stop the frontend, "+rejoin, errors.New(cause)
	case errors.Is(err, client.ErrRefusedByDate):
		cause, _ := errkind.CauseAndFix(err)
		what, err = "this frontend's certificate does not hold by the authority's clock", errors.New(cause)
		fix = "set the authority's clock if it is wrong; otherwise stop the frontend, " + rejoin
	}
	l.cause = errkind.WithFix(fix, "%s, and it learns of no revocation: %w", what, err)
	if l.state == Down && l.failure == what {
		return
	}
	l.state, l.failure = Down, what
	l.logger.Log(context.Background(), level, what+"; serving what the replica holds, and trying again", "cause", err, "fix", fix)
	l.changed.Broadcast()
}

// stall notes that the log cannot be followed, for a cause that is reported elsewhere.
func (l *link) stall() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.failure, l.cause = "", nil; l.state != Down {
		l.state = Down
		l.changed.Broadcast()
	}
}

// snapshot returns the link's status as it is now.
func (l *link) snapshot() linkStatus {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.linkStatus
}

// LinkFailure says why the link is Down, with the fix, and is nil in any other state, or if only the disk is at fault.
func (r *Replica) LinkFailure() error { return r.link.snapshot().downCause() }

func (s linkStatus) downCause() error {
	if s.state != Down {
		return nil
	}
	return s.cause
}

// Link returns the state of the link.
func (r *Replica) Link() Link { return r.link.snapshot().state }

// Revoked reports whether the authority has revoked this frontend, whose
// replica then stays as it is for good.
func (r *Replica) Revoked() bool { return r.link.snapshot().revoked }

// LinkChanged returns a channel that is closed when Link next changes, or a new copy is put in place.
func (r *Replica) LinkChanged() <-chan struct{} { return r.link.changed.Next() }

// AwaitFresh waits until there is a whole copy that is as fresh as can be had: it
// has caught up, or the authority is down or has taken too long. It reports
// false if ctx ended first.
func (r *Replica) AwaitFresh(ctx context.Context) bool {
	for {
		changed := r.LinkChanged()
		var patience time.Duration
		switch r.Link() {
		case connecting:
			patience = time.Until(r.link.started.Add(answerWait))
		case catchingUp:
			patience = time.Until(r.link.started.Add(catchUpWait))
		case Live, Down:
		}
		var timeout <-chan time.Time
		if patience > 0 {
			timeout = time.After(patience)
		} else if r.Present() {
			return true
		}
		select {
		case <-changed:
		case <-timeout:
		case <-ctx.Done():
			return false
		}
	}
}

const fixClock = "set the clock that is wrong, as with `timedatectl set-ntp true`; the frontend then catches up by itself or says what else it needs, so leave its --dir as it is until then"

// ClockFailure is not nil while this machine's clock, or a certificate from a wrong date, keeps the replica from
// the authority, so that its CRLs stand still. It blames this clock only if the replica's own CRL speaks
// against it too: an authority that is away for long, or whose clock is wrong, must not take
// its frontends down with it.
func (r *Replica) ClockFailure() error {
	trust, status := r.Trust(), r.link.snapshot()
	cause := status.downCause()
	if trust == nil || cause == nil {
		return nil
	}
	if status.postdated {
		return cause
	}
	now, side := r.opts.Now(), "before"
	if errors.Is(cause, client.ErrOutOfDate) && now.Sub(trust.Dated()) > state.MaxQuiet {
		side = "long after"
	} else if !now.Before(trust.Dated()) {
		return nil
	}
	return errkind.WithFix(fixClock, "its clock says %s, which is %s the date of its newest CRL, %s, so it is not ready",
		now.UTC().Format(time.DateOnly), side, trust.Dated().UTC().Format(time.DateOnly))
}
