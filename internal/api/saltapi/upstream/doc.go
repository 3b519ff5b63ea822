// Package upstream passes calls that the rules have allowed to stock salt-api servers, under
// one service account.
//
// A [Client] has a server for each master, and keeps a session with each (server.go). [Client.Run]
// publishes a job for minions on all of them under one jid, which a minion runs once however often it
// hears it (local.go), and merges what their job caches hold (jobs.go). A runner, a wheel call or a hook
// goes to one master, and to the next only if it has provably not been sent. A [Result] names what it lacks.
//
// [Client.Events] reads the event bus of every server, and [Client.Hook] puts a webhook on one.
// [Client.Watch] probes the servers, and [Client.Findings] has the results for `fleetpki status`.
package upstream
