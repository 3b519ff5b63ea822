// Package presence knows when each host was last seen, and cleans those that are gone.
//
// A host can show up at any authority and at any frontend. Each of these places collects its
// sightings, has them stored about once a second, outside the log, and then vouches for a span
// of time in which it missed nothing (presence.go). The authorities of a database pass those
// spans on in their notes, so an idle fleet writes next to nothing.
//
// The fleet is watched where the spans of all places overlap, and only watched time counts as
// silence (watch.go). A restart, a standstill and a jump of the clock each begin a new span.
// A machine is gone once all its parts, in Puppet and in Salt, have been silent (machine.go).
//
// Whether a minion is alive at this moment is found out by a roll call of the masters (rollcall.go).
//
// Hosts depart without an admin in two ways: by retire_after (retire.go), and at their own
// request (leave.go). Both ask admission whether the name may be freed.
package presence
