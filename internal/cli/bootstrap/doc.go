// Package bootstrap enrols the host that it runs on, and leaves and renews the files that a
// stock Puppet agent or Salt minion expects. It believes only what the pinned
// CA vouches for, since any node certificate can front a server.
//
// [Puppet] and [Salt] take the same steps. They fetch the CA bundle and the CRLs from a
// server that is not yet verified, and check them against the pin (trust.go). They make a
// key if the host has none, and send its request, with a token's proof or a JWT if there is one.
// They wait for the decision, and write the files.
//
// Each step is safe to repeat, so a run that timed out is carried on by the next. A key is
// never replaced, and another file that is in the way is set aside.
//
// [Renew] is for a host that is enrolled, and takes its pin from the ssldir. It checks in with a
// statement that the host's key signs, and writes what has changed. Only it replaces a key (rekey.go).
// [Leave] has the host cleaned, by a request that it signs in the same way.
package bootstrap
