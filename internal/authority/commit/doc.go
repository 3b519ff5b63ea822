// Package commit makes changes to the store in the name of a [Caller].
//
// A transport turns a connection into a Caller. A use case asks that Caller what it
// may do, and hands its change to [Committer.Change], which checks inside the
// transaction that the caller's certificate still holds, names the caller in the
// audit trail, and copies the events to the process log.
//
// Two things can stop every change. The [Clock] refuses a time that is too far from
// the last one in the store's log, since wrong dates in certificates and CRLs would
// lock the fleet out. The [Disk] remembers a write that failed, so that the authority
// reports it and catches up once there is space again.
package commit
