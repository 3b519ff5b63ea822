// Package replica keeps a frontend's copy of the authority's public state.
//
// It starts from a snapshot, and then follows the log over one stream, on which the
// frontend's reports go the other way. Observers hear of a change once it is stored.
// A checksum shows damage, and a checkpoint in a file of its own shows an older copy
// that was put back. Either way the file is set aside, and the state copied anew.
//
// Each restore of the authority from a backup begins an epoch, whose log may lack
// revocations that this replica has seen. The replica then copies the new epoch, and
// keeps what is missing there in the holdover. It goes on enforcing those losses, and
// hands them over to the authority, until each is back on record or has been waived.
package replica
