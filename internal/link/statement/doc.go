// Package statement is what an enrolled host signs with its own key, for the authority itself to verify.
// A frontend or a web server that passes a statement on can neither make one up nor change it.
//
// A request to leave covers the enrolment, a value that the authority derives from one admission of the key.
// So it is of no use on another host, or once the host has enrolled again.
//
// A check-in, which `fleetpki renew puppet` sends, covers the time. To repeat one gains nothing
// but a public certificate, so it may be as old as two clocks can differ.
package statement
