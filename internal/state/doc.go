// Package state keeps fleetpki's records, and their indexes, in a key-value store.
// The authority and each frontend's replica use this same code.
//
// A [DB] is read through a [View] and changed through a [Tx]. Neither returns an
// error from each call: a failure is remembered, and fails the whole transaction.
//
// keys.go lists what the store holds, which is of three sorts:
//
//   - Public records: the CA chain, hosts, issuances and Salt keys. [DB.Change]
//     appends those that it wrote to a hash-chained log, with events that say why.
//   - What follows from those: indexes, counts and CRLs. One function, Tx.apply,
//     writes a record with its indexes, at the authority and at a replica that
//     follows the log. So [DB.Verify] can replay the log and compare the result.
//   - What only the authority has, outside the log: tokens, sessions, refusals.
//
// The chain and its CRLs are also kept parsed, as an immutable [Trust] that is
// swapped after each change, since every handshake needs them. A long CRL is kept
// and sent in pages, of which a revocation changes only a few (crlpages.go).
//
// [Pruning] drops the records that no decision needs any more. The log keeps them.
//
// A restore from a backup begins a new epoch. A loss is a decision that the backup
// lacks and a frontend remembers. The frontend enforces lost revocations with a
// [DenyList], and hands its losses to the authority, where they stay open until an
// admin or another decision resolves them.
//
// Below this package, store has the interface and the log, store/bolt and postgres
// implement it, locate finds an authority's store, and backup is the file format.
package state
