// Package idlist reads Salt's autosign_file and autoreject_file: a minion id,
// a glob or a regular expression on each line, matched against the whole id.
//
// [File.Load] returns the list as it stands, and parses it again only after a change. Salt
// passes over a faulty line in silence; here it becomes the list's Problem. Lines that are
// plain ids are indexed, so that a long list is quick to match. [File.IsProgram] tells a
// policy program from a list.
//
// A [Scope] is a list of another kind: the globs of the ids that one master serves.
package idlist
