package proxy

import (
	"context"
	"time"
)

// RunWithClock is Run with another clock for certificates, and another interval between looks at them.
func RunWithClock(now func() time.Time, every time.Duration) func(context.Context, Config) error {
	return func(ctx context.Context, config Config) error {
		return run(ctx, config.withDefaults(), clock{now, every})
	}
}
