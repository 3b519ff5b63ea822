package errkind

import "runtime/debug"

// Recover turns a panic into an Internal error that holds the stack. It must be deferred.
func Recover(err *error) {
	if cause := recover(); cause != nil {
		*err = Internal.Errorf("panic: %v\n%s", cause, debug.Stack())
	}
}
