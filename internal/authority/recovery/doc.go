// Package recovery gets back what a restore from a backup lost.
//
// The decisions made after the backup are gone from the store, but the frontends still
// have them. A restore begins an epoch ([BeginEpoch]), and a frontend that finds itself in
// an earlier one hands over what it remembers ([Recovery.HandOver]) before it follows:
//
//   - A revocation on a CRL of this CA is proved by the signature, and is reapplied at
//     once, together with what its holder has obtained since.
//   - All else is a frontend's word. It is stored as a loss, which an admin decides again
//     or lets stand ([Recovery.Settle]). Until then a Salt key that is said to have been
//     revoked is held back.
//
// CRL numbers jump ahead in a new epoch, so that no client takes a new list for an old one.
package recovery
