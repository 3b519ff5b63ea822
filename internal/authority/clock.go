package authority

import (
	"context"
	"fmt"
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

var clockCheck = finding.Check{Code: "authority-clock", Level: finding.Fault}

// clockWatch is what an authority believes about the time.
type clockWatch struct {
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
	// tried is set once upkeep has met the step, which then tries again at its own pace.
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

// start takes up what the store knows, and judges the clock by it. trusted is the date of --trust-clock, if any.
func (w *clockWatch) start(v *state.View, trust *state.Trust, now time.Time, trusted string) error {
	now = now.Round(0)
	w.believed, w.leap = v.LoggedTime(), v.Leap()
	// An earlier release left its log quiet for months, but not its CRL.
	if dated := trust.Dated(); dated.After(w.believed) && !dated.After(now) {
		w.believed = dated
	}
	by := now.Sub(w.believed)
	if by.Abs() > clockSlack && (trusted == now.Format(time.DateOnly) || trusted == now.UTC().Format(time.DateOnly)) {
		w.believed, w.leap, w.unlogged = now, state.Leap{}, &clockStep{by: by, confirmed: true}
	}
	_, err := w.judge(func() time.Time { return now })
	return err
}

// judge reads the clock and returns how far it may be ahead, or else why it is not believed.
func (w *clockWatch) judge(clock func() time.Time) (lead time.Duration, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := clock().Round(0)
	by, lead := now.Sub(w.believed), w.leap.LeadAt(w.believed)
	switch {
	case by.Abs() <= clockSlack:
		// The mark never sinks, or many small steps back would add up unseen.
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

// ClockFailure says why the clock is not believed, or is nil.
func (a *Authority) ClockFailure() error {
	_, err := a.clock.judge(a.now)
	return err
}

// earliest returns the time that has surely come.
func (a *Authority) earliest() time.Time {
	from, _ := a.span(0)
	return from
}

// span returns the start and the length of a validity that covers ttl from now, whatever the true time is.
func (a *Authority) span(ttl time.Duration) (from time.Time, length time.Duration) {
	lead, _ := a.clock.judge(a.now)
	if ttl > 0 {
		// A sum that overflows is longer than any CA lasts.
		ttl = max(ttl, ttl+lead)
	}
	return a.now().Add(-lead), ttl
}

// clockMoved logs the beginning and the end of a refusal, and reports whether upkeep has anything to catch up on.
func (a *Authority) clockMoved() bool {
	err := a.ClockFailure()
	a.clock.mu.Lock()
	defer a.clock.mu.Unlock()
	was := a.clock.refusing
	switch a.clock.refusing = err != nil; {
	case err != nil && !was:
		a.log.Error("the clock has jumped", "error", err)
	case err == nil && was:
		a.log.Info("the clock is right again")
	}
	return err == nil && (was || a.clock.unlogged != nil && !a.clock.unlogged.tried)
}

// keepClock puts a step of the clock into the log, so that the next start is judged from there.
func (a *Authority) keepClock(ctx context.Context) error {
	if err := a.ClockFailure(); err != nil {
		return err
	}
	a.clock.mu.Lock()
	step, leap := a.clock.unlogged, a.clock.leap
	if step != nil {
		step.tried = true
	}
	a.clock.mu.Unlock()
	if step == nil {
		return nil
	}
	if _, err := a.change(ctx, itself, func(tx *state.Tx) error {
		tx.PutLeap(leap)
		tx.Log(&pb.Event{Action: pb.Action_ACTION_CLOCK_MOVED, Detail: step.String()})
		// These would outlast their --ttl by as much as the clock was ahead.
		for _, t := range unspentTokens(tx, func(t *pb.Token) bool { return t.GetCreated().AsTime().After(tx.Now().Add(clockSlack)) }) {
			revokeToken(tx, t)
		}
		return nil
	}); err != nil {
		return err
	}
	a.clock.mu.Lock()
	defer a.clock.mu.Unlock()
	if a.clock.unlogged == step {
		a.clock.unlogged = nil
	}
	return nil
}

func (a *Authority) clockFindings() []*pb.HealthFinding {
	if err := a.ClockFailure(); err != nil {
		return []*pb.HealthFinding{clockCheck.Found(ownSubject, err)}
	}
	return nil
}

// compareClocks adds a finding to the note of each other authority whose clock differs from this one's.
func (a *Authority) compareClocks(notes []peerNote) []peerNote {
	for _, note := range notes {
		if skewed := finding.Clock(clockCheck.Code, note.GetName(), note.GetTime().AsTime().Add(note.age).Sub(a.now())); skewed != nil && note.serving {
			note.Findings = append(note.Findings, skewed)
		}
	}
	return notes
}
