// Package saltapi serves Salt's REST API (rest_cherrypy) from the authority. It answers the
// wheel's key functions from the store, and passes all other calls to a stock salt-api.
//
// One request is an exchange, which goes through these steps:
//
//  1. routes.go finds its route, and reads its body within a memory budget.
//  2. session.go finds its user, by a session token or by a password that package login checks.
//  3. Package lowstate turns the body into calls, and run.go has package acl check each.
//     None runs unless all are allowed.
//  4. keys.go and wheel.go run a key function. manage.go tells which minions are up, where one
//     master could not. Package upstream runs any other call, on every master if it is for
//     minions, and fleet.go judges a result that lacks a master.
//  5. reply.go writes the result or the error, as JSON or YAML.
//
// The hub (events.go) makes Salt's events out of the authority's change log, wheel calls,
// webhooks (hooks.go) and the masters' buses, and streams.go sends them. No event carries a
// secret, and each reaches only the user who caused it and those whose rules could fetch
// the same data.
//
// All settings come from one auth file (authfile.go). A reload replaces them whole, and
// applies to open sessions and streams too.
package saltapi
