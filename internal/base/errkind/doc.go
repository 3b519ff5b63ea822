// Package errkind sorts errors by what the caller can do about them. A kind
// crosses gRPC intact, and only an edge turns it into an HTTP status or exit code.
//
// Give an error its [Kind] where the cause is known, and read it with [Of]. An error
// without one is Internal. [WithFix] keeps the advice apart from the cause, so that a
// finding can show each in its own place.
package errkind
