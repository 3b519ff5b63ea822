// Package skim reads a few fields of a stored certificate without parsing the rest, for
// the commands that go through every host; docs/performance.md says what that saves.
// It checks nothing, so no decision may rest on it.
package skim
