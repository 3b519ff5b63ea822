// Package glob matches shell patterns the way Salt does: over the whole name,
// case-sensitive, with no special meaning for dots, slashes or backslashes.
//
// path.Match differs in its slashes, its backslashes and its negated classes.
package glob
