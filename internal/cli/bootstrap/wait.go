package bootstrap

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"
)

const (
	shortestPause, longestPause = 250 * time.Millisecond, 5 * time.Second
	longestRetryAfter           = time.Minute
	reminderInterval            = time.Minute
)

// waiter paces the attempts of one enrolment, and keeps its user told why it waits.
type waiter struct {
	notef    func(format string, args ...any)
	deadline time.Time
	pause    time.Duration
	shown    string
	shownAt  time.Time
}

func newWaiter(o Options) *waiter {
	return &waiter{notef: o.Notef, deadline: time.Now().Add(o.Timeout), pause: shortestPause}
}

// wait sleeps until the next attempt is due, or fails if the time is up.
// awaited completes the sentence "Waiting for ...".
func (w *waiter) wait(ctx context.Context, awaited string, retryAfter time.Duration) error {
	left := time.Until(w.deadline)
	if left <= 0 {
		return fmt.Errorf("timed out, but the same command will carry on from here; it was waiting for %s", awaited)
	}
	if awaited != w.shown || time.Since(w.shownAt) >= reminderInterval {
		w.notef("Waiting up to %s for %s", left.Round(time.Second), awaited)
		w.shown, w.shownAt = awaited, time.Now()
	}
	pause := max(w.pause, min(retryAfter, longestRetryAfter))
	pause += rand.N(pause / 4) //nolint:gosec // It only spreads out hosts that boot together.
	w.pause = min(2*w.pause, longestPause)
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(min(pause, left)):
		return nil
	}
}
