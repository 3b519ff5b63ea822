// Package saltkey shows the authority's Salt keys as a master's pki_dir would
// hold them, and decides on them in the terms of salt-key and the wheel
// functions key.*: patterns, directories and the include options.
//
// The salt-key command and salt-api both stand on it, and reach the authority through
// [Authority]. A [Selector] picks keys, and [List], [Print] and [Finger] return them as a
// [Listing]. A change has two steps, so that a prompt can come between: [Plan] finds the
// keys, and [Change.Apply] decides on just those, each by its identity.
package saltkey
