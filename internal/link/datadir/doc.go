// Package datadir names the files that authorities, frontends and admins keep under --dir.
//
// A [Dir] has a method for each name, so that no other package spells one. [Dir.Lock] keeps
// two servers out of one directory.
package datadir
