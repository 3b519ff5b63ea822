// Package mirror keeps a stock salt-master's minion keys in step with the authority.
//
// One goroutine offers the authority the keys that minions leave in the pki_dir. Another
// writes the decided keys there. For each id, that one compares three accounts: the
// replica, the files, and a ledger of what it wrote before, which tells its own files
// from local changes. It goes in this order, so that a kill at any point loses nothing:
//
//  1. The ledger notes the files about to be written, and any cut-off that must follow.
//  2. The key files are changed, and synced.
//  3. The ledger notes them as mirrored.
//  4. If an accepted key has left, a dropfile has the master change its session key.
//
// What others do to those files may be meant, so it is first put to the authority (clerk.go).
//
// A revision is reported as in force only after the master's event of that change.
package mirror
