package commit

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
)

// An authority compares its clock with the last time that it believed, which at a start is that of its log.
//
//   - A step of up to clockSlack, either way, does no harm, since all that is signed is backdated by as much.
//   - A step forward of up to state.MaxQuiet is a [state.Leap]: a holiday or an error, and nothing tells
//     which. For leapDoubt the authority acts so that it is right in both cases. It signs for the whole
//     span of possible times, takes for ended only what had ended by the earliest, and lets the clock go back.
//   - After any other step it does not start, or if it runs it changes and signs nothing, until the
//     clock is put right or an admin confirms the date.
const (
	clockSlack = ca.Backdate
	leapDoubt  = 7 * 24 * time.Hour
)

// ClockCheck finds a clock that is wrong.
var ClockCheck = finding.Check{Code: "authority-clock", Level: finding.Fault}

// Clock is what an authority believes about the time.
type Clock struct {
	// Now reads the machine's clock, believed or not.
	Now func() time.Time
	log *slog.Logger

	mu sync.Mutex
	// believed is the latest reading that was believed. It has no monotonic part, which would hide a step.
	believed time.Time
	leap     state.Leap
	// unlogged is a step that was believed, and that the store has yet to hear of.
	unlogged *clockStep
	refusing bool
}

type clockStep struct {
	by        time.Duration
	confirmed bool
	// tried is set once maintenance has met the step, which then tries again at its own pace.
	tried bool
}

func (s *clockStep) String() string {
	text := fmt.Sprintf("the clock is %s past the last time known", daysOf(s.by))
	if s.by < 0 {
		text = fmt.Sprintf("the clock went back by %s", daysOf(s.by))
	}
	if s.confirmed {
		text += ", and --trust-clock confirmed it"
	}
	return text
}

func daysOf(d time.Duration) string {
	if days := d.Abs().Round(24*time.Hour) / (24 * time.Hour); days != 1 {
		return fmt.Sprintf("%d days", days)
	}
	return "a day"
}

// StartClock judges the clock by the last time that the store knows. trusted is the date of --trust-clock, if any.
func StartClock(v *state.View, trust *state.Trust, clock func() time.Time, trusted string, log *slog.Logger) (*Clock, error) {
	w, now := &Clock{Now: clock, log: log}, clock().Round(0)
	w.believed, w.leap = v.LoggedTime(), v.Leap()
	// An earlier release left its log quiet for months, but not its CRL.
	if dated := trust.Dated(); dated.After(w.believed) && !dated.After(now) {
		w.believed = dated
	}
	by := now.Sub(w.believed)
	if by.Abs() > clockSlack && (trusted == now.Format(time.DateOnly) || trusted == now.UTC().Format(time.DateOnly)) {
		w.believed, w.leap, w.unlogged = now, state.Leap{Until: now.Add(leapDoubt)}, &clockStep{by: by, confirmed: true}
	}
	return w, w.Failure()
}

// judge reads the clock and returns how far it may be ahead, or else why it is not believed.
func (w *Clock) judge() (lead time.Duration, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := w.Now().Round(0)
	by, lead := now.Sub(w.believed), w.leap.LeadAt(w.believed)
	switch {
	case by.Abs() <= clockSlack:
		// The believed time never goes back, or many small steps back would add up unseen.
		w.believed = w.believed.Add(max(by, 0))
		return lead, nil
	case by > state.MaxQuiet || by < -lead-clockSlack:
		return lead, errClock(now, w.believed)
	}
	w.believed, w.unlogged = now, &clockStep{by: by}
	w.leap = state.Leap{Lead: min(max(lead+by, 0), state.MaxQuiet), Until: now.Add(leapDoubt)}
	return w.leap.Lead, nil
}

func errClock(now, believed time.Time) error {
	side, otherwise := "after", "the authority was off for so long"
	if now.Before(believed) {
		side, otherwise = "before", "it was wrong back then"
	}
	today := now.UTC().Format(time.DateOnly)
	fix := fmt.Sprintf("set this machine's clock, as with `timedatectl set-ntp true`; or, if today really is %s and %s, "+
		"start it once with `fleetpki serve --trust-clock %[1]s`, or with `trust-clock: %[1]s` in its config file", today, otherwise)
	return errkind.Unavailable.Wrap(errkind.WithFix(fix, "the authority's clock says %s, which is %s %s the last time that it knew, %s, so it signs and changes nothing",
		now.UTC().Format(time.RFC3339), daysOf(now.Sub(believed)), side, believed.UTC().Format(time.RFC3339)))
}

// Failure says why the clock is not believed, or is nil.
func (w *Clock) Failure() error {
	_, err := w.judge()
	return err
}

// Steady reports whether the clock is believed, and has made no step lately. Even a date that an admin confirmed may be wrong.
func (w *Clock) Steady() bool {
	if w.Failure() != nil {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	return !w.believed.Before(w.leap.Until)
}

// Earliest returns the time that has surely come.
func (w *Clock) Earliest() time.Time {
	from, _ := w.Span(0)
	return from
}

// Span returns the start and the length of a validity that covers ttl from now, whatever the true time is.
func (w *Clock) Span(ttl time.Duration) (from time.Time, length time.Duration) {
	lead, _ := w.judge()
	if ttl > 0 {
		// A sum that overflows is longer than any CA lasts.
		ttl = max(ttl, ttl+lead)
	}
	return w.Now().Add(-lead), ttl
}

// Moved logs the beginning and the end of a refusal, and reports whether maintenance has anything to catch up on.
func (w *Clock) Moved() bool {
	err := w.Failure()
	w.mu.Lock()
	defer w.mu.Unlock()
	was := w.refusing
	switch w.refusing = err != nil; {
	case err != nil && !was:
		w.log.Error("the clock has jumped", "error", err)
	case err == nil && was:
		w.log.Info("the clock is right again")
	}
	return err == nil && (was || w.unlogged != nil && !w.unlogged.tried)
}

// Findings reports a clock that is not believed.
func (w *Clock) Findings() []*pb.HealthFinding {
	if err := w.Failure(); err != nil {
		return []*pb.HealthFinding{ClockCheck.Found(OwnSubject, err)}
	}
	return nil
}

// LogStep puts a step of the clock into the log, so that the next start is judged from there. In the same
// change it calls undo with the time after which a record can only have been dated by a clock that was ahead.
func (m *Committer) LogStep(ctx context.Context, undo func(tx *state.Tx, future time.Time)) error {
	w := m.Clock
	if err := w.Failure(); err != nil {
		return err
	}
	w.mu.Lock()
	step, leap := w.unlogged, w.leap
	if step != nil {
		step.tried = true
	}
	w.mu.Unlock()
	if step == nil {
		return nil
	}
	if _, err := m.Change(ctx, Itself, func(tx *state.Tx) error {
		tx.PutLeap(leap)
		tx.Log(&pb.Event{Action: pb.Action_ACTION_CLOCK_MOVED, Detail: step.String()})
		undo(tx, tx.Now().Add(clockSlack))
		return nil
	}); err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.unlogged == step {
		w.unlogged = nil
	}
	return nil
}
