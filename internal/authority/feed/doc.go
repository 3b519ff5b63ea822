// Package feed is what frontends are sent, and what they report back.
//
// A frontend copies the public records once ([Feed.Snapshot]), and from then on follows the
// store's log and the CRLs ([Feed.Follow]). On the same stream it reports how far it has
// got, and how far the compiler and the Salt master beside it have. The reports are held
// in memory only, on the board; the authorities of one database pass them to each other.
//
// Everything that is said about the fleet comes from comparing those reports with the
// store: [Feed.Await] tells an admin when a decision is in force everywhere, and
// [Feed.Findings] tells what is wrong. A frontend that has not reported counts as behind.
// A report is untrusted input, and can only be about the frontend that sent it.
//
// [Feed.QueueReload] has the compilers of a pool reload one at a time.
package feed
