package state

import (
	"bytes"
	"crypto/sha256"
	"time"
)

// Document is a text that clients fetch, with the time from which this process served it.
type Document struct {
	PEM    []byte
	Since  time.Time
	digest []byte
}

// Digest returns the SHA-256 of a text of a Trust.
func (d Document) Digest() []byte { return d.digest }

// ChangedAfter reports whether a client that fetched at t may have another text. If the clock has been set
// since the text was first served, Since is off by as much, so the time that has elapsed counts as well.
func (d Document) ChangedAfter(t time.Time) bool {
	now := time.Now()
	return d.Since.After(t) || now.Round(0).Sub(t)-now.Sub(d.Since) > time.Second
}

// after readies a text to be served from now on, unless it is the same as previous.
// The time of signing would be too early: a client may have fetched the old text since.
func (d Document) after(previous Document, now time.Time) Document {
	if bytes.Equal(previous.PEM, d.PEM) {
		return previous
	}
	digest := sha256.Sum256(d.PEM)
	return Document{d.PEM, now, digest[:]}
}
