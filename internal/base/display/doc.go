// Package display prepares text for a terminal. Minion ids, extensions and addresses are
// untrusted input. Printed as they are, they could move the cursor, reorder a line or forge
// one, and so have an operator approve the wrong host.
//
// Pass prose through [Text], a name through [Name], a command that a user may paste through
// [Shell], and encoded JSON through [JSON]. A [Table] escapes its own cells.
package display
