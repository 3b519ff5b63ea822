// Package signing registers a Salt master's key with the authority, and keeps in the
// pki_dir the signature that lets minions fail over to that master.
//
// The key is signed only if the frontend's token grants that, or an admin orders it. A master
// that has never run is first given a key pair. Nothing is written while the master's minions may trust
// another signing key. A master reads its signature only as it starts, so the [Signer]
// also judges, from the time of that start, whether the running master sends it.
//
// A new key for the master waits beside the old one, and takes its place while the master is stopped (rekey.go).
package signing
