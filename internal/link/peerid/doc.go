// Package peerid defines how fleetpki's own processes recognise each other: the CA by
// a pin, and a process under that CA by a URI name in its certificate.
//
// The URI names have the scheme "fleetpki". No host's request or token can obtain one.
//
// The [Pin] is the value of `ca fingerprint`, and the public part of a token. A host
// that trusts nothing yet checks the CA against it. Under a root that was made for this
// fleet alone, the pin is the hash of the root's key. A company's root has other CAs
// under it, so there the pin covers the root's key and the key of the fleet's first
// issuing CA. Pins are baked into images and must outlive that CA. So at each rotation
// the CA that steps down certifies the key of the one that takes over ([Link]). The first
// CA's certificate and these links are the succession. It is public, and servers show it
// to whoever has a pin to check.
package peerid
