// Package bolt is the embedded store: one bbolt file that one process holds.
//
// It adds four things to bbolt. A reader never sees a commit that is still on its
// way to the disk. A broken file gives [ErrDamaged], where bbolt would panic. A large
// value is kept apart, so that it is not written again with its neighbours. And the log
// is packed into full pages, where the records that it holds are not stored again (tape.go).
package bolt
