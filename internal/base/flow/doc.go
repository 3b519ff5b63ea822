// Package flow paces work between goroutines, in the ways that sync, x/sync
// and x/time leave out.
//
// A [Signal] wakes those who wait for a change, and unlike sync.Cond it works in a
// select. A [Batcher] lets the calls that arrive during one piece of work share the
// next; singleflight would give them the answer of work that began before they
// asked. A [LogQuota] keeps unauthenticated clients from filling the process log.
// [Sleep] is a pause that a context can end.
package flow
