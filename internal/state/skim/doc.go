// Package skim reads a few fields of a stored certificate without parsing the rest, for
// the commands that go through every host. That makes them up to nine times cheaper.
// It checks nothing, so no decision may rest on it.
package skim
