package proxy

import (
	"context"
	"time"
)

// RunWithClock is Run with another clock for certificates, and another interval between looks at them.
func RunWithClock(now func() time.Time, every time.Duration) func(context.Context, Config) error {
	return func(ctx context.Context, config Config) error {
		return run(ctx, config.withDefaults(), clock{now, every, 0})
	}
}

// RunPatiently is RunWithClock for a frontend of a pool that waits long for its master and compiler.
func RunPatiently(now func() time.Time) func(context.Context, Config) error {
	return func(ctx context.Context, config Config) error {
		return run(ctx, config.withDefaults(), clock{now, 50 * time.Millisecond, time.Minute})
	}
}
