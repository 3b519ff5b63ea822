// Package durable changes files so that a reader, or a restart after a power
// cut, finds either the old state or the new one, and never part of either.
//
// A [File] is written under a temporary name, synced, and renamed into place; then its
// directory is synced. A [Tree] does the same for a whole directory. [SetAside] moves what
// is in the way to a place where it can be found again, in place of deleting it.
package durable
