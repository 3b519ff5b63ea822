// Package errkind sorts errors by what the caller can do about them. A kind
// crosses gRPC intact, and only an edge turns it into an HTTP status or exit code.
package errkind

import (
	"context"
	"errors"
	"fmt"
)

// Kind is a class of failure.
type Kind int

const (
	// Internal is a fault of ours. Its text is for the log, not for unauthenticated clients.
	Internal Kind = iota
	// Invalid input will never work as it is.
	Invalid
	// NotFound means that nothing has the name.
	NotFound
	// Conflict means that the current state forbids the change.
	Conflict
	// Unauthenticated means that the caller's certificate or token does not hold.
	Unauthenticated
	// Forbidden means that a known caller may not do this.
	Forbidden
	// Unavailable means that the same call may work later.
	Unavailable
	// Exhausted means that a limit was reached.
	Exhausted
)

type kindError struct {
	error
	kind Kind
}

func (e kindError) Unwrap() error { return e.error }

// Errorf is fmt.Errorf for an error of this kind.
func (k Kind) Errorf(format string, args ...any) error {
	return kindError{fmt.Errorf(format, args...), k}
}

// Wrap gives err this kind and keeps its text. It returns nil for nil.
func (k Kind) Wrap(err error) error {
	if err == nil {
		return nil
	}
	return kindError{err, k}
}

// Of returns the outermost kind in err's chain.
func Of(err error) Kind {
	if kinded, ok := errors.AsType[kindError](err); ok {
		return kinded.kind
	}
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return Unavailable
	}
	return Internal
}
