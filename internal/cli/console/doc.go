// Package console serves an admin's web pages on loopback. It is a client of
// the authority, and can do only what the admin's own certificate allows.
//
// A one-time link starts the session of one browser, and each later request must prove that
// it is that browser's (session.go). A page is a template and a function that fills its
// view; [Console.Serve] lists them. An open page polls a digest of the fleet's status, its
// edition, and fetches itself again when that changes.
//
// A form carries a digest of what the admin was shown. If the host has changed since, the
// decision is refused (decide.go).
package console
