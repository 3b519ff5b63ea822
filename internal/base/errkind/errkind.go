package errkind

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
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

// fixError keeps what is wrong apart from what to do about it, so that a
// finding can show each in its own place.
type fixError struct {
	cause error
	fix   string
}

func (e *fixError) Error() string { return e.cause.Error() + "; " + e.fix }

func (e *fixError) Unwrap() error { return e.cause }

// WithFix returns an error that reads "cause; fix". The cause is formatted as by fmt.Errorf.
func WithFix(fix, format string, args ...any) error {
	return &fixError{fmt.Errorf(format, args...), fix}
}

// CauseAndFix returns the outermost fix that [WithFix] gave err, if any, and the rest of its text.
func CauseAndFix(err error) (cause, fix string) {
	fixable, ok := errors.AsType[*fixError](err)
	if !ok {
		return err.Error(), ""
	}
	return strings.Replace(err.Error(), fixable.Error(), fixable.cause.Error(), 1), fixable.fix
}

// Recover turns a panic into an Internal error that holds the stack. It must be deferred.
func Recover(err *error) {
	if cause := recover(); cause != nil {
		*err = Internal.Errorf("panic: %v\n%s", cause, debug.Stack())
	}
}

// Code names the reason for an error, where a program has to tell reasons of one kind apart.
type Code string

type codeError struct {
	error
	code Code
}

func (e codeError) Unwrap() error { return e.error }

// Wrap gives err this code, and keeps its text and kind. It returns nil for nil.
func (c Code) Wrap(err error) error {
	if err == nil || c == "" {
		return err
	}
	return codeError{err, c}
}

// CodeOf returns the outermost code in err's chain, if there is one.
func CodeOf(err error) Code {
	coded, _ := errors.AsType[codeError](err)
	return coded.code
}
