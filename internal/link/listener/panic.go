package listener

import (
	"log/slog"
	"net/http"
	"runtime/debug"

	"github.com/fleetpki/fleetpki/internal/base/flow"
)

// logPanics reports a handler's panic as the fault it is. The connection is
// then cut, so that half a reply cannot pass for a whole one.
func logPanics(handler http.Handler, logger *slog.Logger) http.Handler {
	var quota flow.LogQuota
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer func() {
			cause := recover()
			if cause == nil {
				return
			}
			if cause != http.ErrAbortHandler { //nolint:errorlint // It is panicked with as it is.
				quota.Spend(logger).Error("a request panicked", "cause", cause, "stack", string(debug.Stack()))
			}
			panic(http.ErrAbortHandler)
		}()
		handler.ServeHTTP(w, r)
	})
}
