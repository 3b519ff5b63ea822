package textfile

import "fmt"

// FaultError is what is wrong with a file, kept apart from what to do about it.
type FaultError struct {
	Cause error
	Fix   string
}

// Faultf returns a FaultError whose cause is formatted as by fmt.Errorf.
func Faultf(fix, format string, args ...any) error {
	return &FaultError{fmt.Errorf(format, args...), fix}
}

func (f *FaultError) Error() string { return f.Cause.Error() + "; " + f.Fix }

func (f *FaultError) Unwrap() error { return f.Cause }
