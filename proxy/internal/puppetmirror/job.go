package puppetmirror

import (
	"time"

	"github.com/fleetpki/fleetpki/proxy/internal/retry"
)

// job is slow work that runs beside the main loop, one attempt at a time.
type job struct {
	running bool
	backoff retry.Backoff
	// retryAt is zero unless the last attempt failed.
	retryAt time.Time
}

// start runs work, unless the job is running or resting after a failure. done runs on the main loop.
func (m *Mirror) start(j *job, work func() error, done func(error)) {
	if j.running || time.Now().Before(j.retryAt) {
		return
	}
	j.running = true
	m.workers.Go(func() {
		err := work()
		m.results <- func() {
			j.running, j.retryAt = false, time.Time{}
			if err != nil {
				j.retryAt = time.Now().Add(time.Second + j.backoff.Next())
			} else {
				j.backoff.Reset()
			}
			done(err)
		}
	})
}

// shorten returns how long the main loop may sleep, if it meant to for delay.
func (j *job) shorten(delay time.Duration) time.Duration {
	if j.running || j.retryAt.IsZero() {
		return delay
	}
	rest := time.Until(j.retryAt)
	if rest <= 0 {
		j.retryAt = time.Time{}
	}
	return min(delay, rest)
}
