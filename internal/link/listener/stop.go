package listener

import (
	"context"
	"time"
)

type stopKey struct{}

// DelayStop returns a context that ends delay after ctx does. In between,
// servers that run under it go on serving, and [Stopping] is true.
func DelayStop(ctx context.Context, delay time.Duration) (context.Context, context.CancelFunc) {
	serving, cancel := context.WithCancel(context.WithValue(context.WithoutCancel(ctx), stopKey{}, ctx))
	context.AfterFunc(ctx, func() { time.AfterFunc(delay, cancel) })
	return serving, cancel
}

// Stopping reports whether the server of a request is about to stop, and so should fail its health check.
func Stopping(request context.Context) bool {
	told, ok := request.Value(stopKey{}).(context.Context)
	return ok && told.Err() != nil
}
