// Package extension is the frontend's end of the extension in a Salt master, whose code is in
// integrations/salt. A master without it works too, only more slowly and without its automation.
//
// The two meet at a socket in the master's cachedir, which only the master's user can open. Each
// message is a line of JSON, and the first one of a connection is a call.
//
//   - The wheel module makes one call, to list keys or to ask for decisions, and gets one reply.
//   - The engine stays connected. It is sent numbered orders, and answers each when that is done: to
//     take the dropfile and change the session key, to ping minions, or to fire salt/key.
//
// Nothing that the engine says counts as a cut-off. The mirror still waits for the master's own event.
package extension
