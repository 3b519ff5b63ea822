// Package bolt is the embedded store: one bbolt file that one process holds.
//
// It adds three things to bbolt. A reader never sees a commit that is still on its
// way to the disk. A broken file gives [ErrDamaged], where bbolt would panic. And a
// large value is kept apart, so that it is not written again with its neighbours.
package bolt
