// Package store provides ordered key-value transactions with group commit, and
// the hash-chained log of changes. It knows nothing of what the values mean.
//
// A [Backend] is the database itself: a bbolt file (package bolt), or PostgreSQL,
// which is also [Shared] between processes. [Store] adds a format version, with its
// [Migration], and group commit: updates that arrive during one sync share the next. Each runs on a [Buffer]
// of its own, so that one that fails takes none of the others with it.
//
// The log is a range of keys in the same store, so an entry is committed together
// with the change that it describes. Each entry's hash covers the one before, and so
// a [Position] names a whole history.
package store
