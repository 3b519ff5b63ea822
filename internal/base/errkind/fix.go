package errkind

import (
	"errors"
	"fmt"
	"strings"
)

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
