// Package leave is the signature by which a host asks to be cleaned.
//
// It covers the enrolment, a value that the authority derives from one admission of the key.
// So a frontend that passes it on cannot use it on another host, or once the host has enrolled again.
package leave
