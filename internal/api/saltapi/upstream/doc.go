// Package upstream passes calls that the rules have allowed to stock salt-api servers, under
// one service account.
//
// A [Client] has a list of servers, and keeps a session with each (server.go). [Client.Run] tries
// the next server only if the call has provably not been sent, because a Salt job is not safe to
// repeat. It reports each job's id, so that its owner can be recorded, and so that a call which
// times out can say where to fetch the result.
//
// [Client.Events] reads the event bus of every server, and [Client.Hook] puts a webhook on one.
// [Client.Watch] probes the servers, and [Client.Findings] has the results for `fleetpki status`.
package upstream
