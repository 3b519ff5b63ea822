package flow

import (
	"log/slog"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

const (
	burst    = 100
	interval = 10 * time.Second
)

// LogQuota allows a burst of lines, and then one now and then. The zero value is ready.
type LogQuota struct {
	mu        sync.Mutex
	allowance *rate.Limiter
	skipped   int
}

// Spend returns the logger for one line, which is silent past the quota. The
// next line that is written says how many were not.
func (q *LogQuota) Spend(logger *slog.Logger) *slog.Logger {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.allowance == nil {
		q.allowance = rate.NewLimiter(rate.Every(interval), burst)
	}
	if !q.allowance.Allow() {
		q.skipped++
		return slog.New(slog.DiscardHandler)
	}
	if q.skipped > 0 {
		logger, q.skipped = logger.With("lines_skipped", q.skipped), 0
	}
	return logger
}
