// Package client connects frontends and admins to the authority, with the
// credentials that they keep in a data directory.
//
// [Join] spends an enrolment token for a certificate, once. From then on [Open] reads the
// directory and returns a [Client], and [Client.RenewIfDue] keeps the certificate fresh.
// [Login] gets an admin's certificate for a JWT instead, and that one is never renewed.
//
// A client does not trust a host name. It takes a server for the authority if the
// certificate comes from the pinned CA and has the authority's URI name (see package
// peerid), and if neither it nor its CA is known to be revoked or retired (trust.go).
//
// Given several addresses, a client stays with one authority until that is unavailable, and
// then repeats the call at the next (conn.go). Each address has its own gRPC connection,
// which notes why its last handshake failed, so that errors can name the fix (endpoint.go).
package client
