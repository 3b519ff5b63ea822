package puppetmirror

import (
	"cmp"
	"context"
	"crypto/tls"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// sessionRenewal keeps a witness's session young, so that its expiry never passes for a reload.
	sessionRenewal = 2 * time.Second
	// sessionTrust is how long a session that could not be renewed still proves anything.
	sessionTrust = 30 * time.Second
)

// witness finds out whether the server has read its files since a moment at which they were in place.
//
// A handshake does not show which CRL a server holds. But Puppet Server, Apache
// and nginx all take in a CRL by building their TLS context anew, which ends the
// sessions of the old one. So the witness keeps a session, and tries to resume
// it. As long as that works, a revoked agent could resume its own.
//
// A server that resumes no sessions gives itself away by closing an open
// connection, by going down, or by showing another certificate.
type witness struct {
	probe prober
	want  *files
	// before is how the server looked at first, and last at the latest look.
	before, last sight
	answered     time.Time

	// sessions are oldest first. The oldest is tried. A newer one takes its place
	// only after both were held for a while, since it might be from after a reload.
	sessions []*tls.ClientSessionState
	renewed  time.Time
	// resumes means that sessions are the evidence, and ended that the last try failed.
	resumes, ended bool
	// doubtful means that a try of the only session was cut off. The server may have
	// spent it, so its end proves nothing alone. If it resumes, it proves as much as ever.
	doubtful bool

	restarted    bool
	held, closed atomic.Bool
	stop         func()
	// commanded means that the reload command has succeeded meanwhile.
	commanded bool
}

// newWitness needs want to be on disk. The caller calls stop.
func newWitness(ctx context.Context, probe prober, want *files) *witness {
	w := &witness{probe: probe, want: want, stop: func() {}}
	// Some servers issue sessions that they never resume, so each is tried first.
	// One try may also fail because Puppet Server rereads the new CRL just then.
	for range 4 {
		w.before = probe.look(ctx, want, nil)
		w.last, w.restarted, w.answered = w.before, w.before.absent, time.Now()
		if w.before.session == nil {
			break
		}
		w.sessions = []*tls.ClientSessionState{w.before.session}
		// The second try shows whether the server issues a session to follow the first,
		// and that the spare is from before any reload. A reload may cut one try off.
		first, spare := w.trySession(ctx), probe.look(ctx, want, nil).session
		if w.resumes = first && w.trySession(ctx); w.resumes {
			if spare != nil {
				w.sessions = append(w.sessions, spare)
			}
			w.renewed = time.Now()
			break
		}
		w.sessions, w.ended, w.doubtful = nil, false, false
	}
	return w
}

// holdConnection adds an open connection to the evidence. A busy server may close
// one for other reasons, so it serves only to confirm a reload that was ordered.
func (w *witness) holdConnection(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	var holder sync.WaitGroup
	w.stop = func() {
		cancel()
		holder.Wait()
	}
	conn, _ := w.probe.open(ctx, w.want, nil)
	w.held.Store(conn != nil)
	holder.Go(func() {
		for ; conn != nil; conn, _ = w.probe.open(ctx, w.want, nil) {
			if conn.awaitClosure() {
				w.closed.Store(ctx.Err() == nil)
				return
			}
		}
	})
}

// look brings the evidence up to date, and returns what a new connection shows.
func (w *witness) look(ctx context.Context) sight {
	seen := w.probe.look(ctx, w.want, nil)
	w.last, w.restarted = seen, w.restarted || seen.absent
	if seen.err != nil {
		return seen
	}
	if !w.ended && time.Since(w.answered) > sessionTrust {
		w.sessions = nil
	}
	w.answered = time.Now()
	// Only a session that was issued while the oldest still held is from before the reload.
	if w.trySession(ctx) && seen.session != nil && time.Since(w.renewed) > sessionRenewal {
		w.sessions, w.renewed = append(w.sessions[max(0, len(w.sessions)-1):], seen.session), time.Now()
	}
	return seen
}

// trySession reports whether the server has resumed the oldest session.
func (w *witness) trySession(ctx context.Context) bool {
	if len(w.sessions) == 0 {
		return false
	}
	// Java takes each ticket once, and issues the next along with its reply.
	switch try := w.probe.look(ctx, w.want, w.sessions[0]); {
	case try.resumed && (try.session != nil || try.status != 0):
		w.ended, w.doubtful, w.sessions[0] = false, false, cmp.Or(try.session, w.sessions[0])
		return true
	case try.err == nil && !try.resumed:
		w.ended = true
	case try.absent || w.ended:
	case len(w.sessions) > 1:
		w.sessions = w.sessions[1:] // It may be spent, and would then fail for that alone.
	default:
		w.doubtful = true
	}
	return false
}

// reloaded reports whether the server, as last seen, has read its files and admits no session from before.
func (w *witness) reloaded() bool {
	switch {
	case w.last.err != nil:
		return false
	case len(w.sessions) > 0:
		return w.ended && (!w.doubtful || w.stirred())
	default:
		return w.stirred()
	}
}

// proven reports whether the files that it has read are the witness's.
func (w *witness) proven() bool { return w.reloaded() && w.last.differs(w.want) == nil }

// stirred reports whether there was a sign of a reload other than the end of a session.
func (w *witness) stirred() bool {
	return w.restarted || w.closed.Load() || w.before.differs(w.want) != nil && w.last.differs(w.want) == nil
}

// spent reports whether no further reload could be seen, so that it takes a new witness.
func (w *witness) spent() bool {
	return w.before.err != nil && !w.restarted || w.doubtful && w.ended && !w.stirred()
}

// blind reports whether a reload for a CRL would leave no sign at all.
func (w *witness) blind() bool { return !w.resumes && !w.held.Load() }
