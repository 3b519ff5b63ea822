// Package saltwire is the minion's side of Salt's sign-in over ZeroMQ, and a reader
// of a master's event bus.
//
// A sign-in refuses the replies that a minion with the same files would refuse, with
// one sentinel error for each check, and reports what it saw also when a check
// fails. It never retries: silence can mean that the request cost the master a worker.
//
// [SignIn] and [Probe] build the request (signin.go), send it over one bounded connection
// (transport.go), and check the reply (reply.go). A [Bus] picks out of a master's events
// those that tell of a new session key, of a minion that is alive, and of a key that the master
// has decided on. It also reads the returns of the [SigningState] (signing.go).
package saltwire
