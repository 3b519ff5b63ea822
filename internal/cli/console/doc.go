// Package console serves the web pages of an admin or a viewer on loopback. It is a client of
// the authority, and can do only what that person's own certificate allows.
//
// A one-time link starts the session of one browser, and each later request must prove that
// it is that browser's (session.go). A page is a template and a function that fills its
// view; [Console.Serve] lists them. An open page polls a digest of the fleet's status, its
// edition, and fetches itself again when that changes.
//
// A form carries an item for each request, certificate or key, with a digest of what the admin was shown.
// A selection of items is reviewed on one page (review.go). An item whose host has changed since is left out of
// the decision (decide.go), which leads back to the page that it came from, with a notice of its outcome.
package console
