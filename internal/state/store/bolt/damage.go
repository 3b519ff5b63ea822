package bolt

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"strings"
)

// catchDamage turns bbolt's ways of reporting a broken file, a panic or a memory
// fault, into ErrDamaged. A panic in our own code stays one.
func catchDamage(fn func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		cause := recover()
		if cause == nil {
			return
		}
		if _, fault := cause.(interface{ Addr() uintptr }); !fault && !panickedInBolt() {
			panic(cause)
		}
		err = fmt.Errorf("%w: %v", ErrDamaged, cause)
	}()
	return fn()
}

// panickedInBolt is for a deferred function: the stack still shows where the panic began.
func panickedInBolt() bool {
	callers := make([]uintptr, 32)
	frames := runtime.CallersFrames(callers[:runtime.Callers(3, callers)])
	for {
		frame, more := frames.Next()
		if !strings.HasPrefix(frame.Function, "runtime.") || !more {
			return strings.HasPrefix(frame.Function, "go.etcd.io/bbolt")
		}
	}
}
