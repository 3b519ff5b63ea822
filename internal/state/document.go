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

// after readies a text to be served from now on, unless it is the same as previous.
// The time of signing would be too early: a client may have fetched the old text since.
func (d Document) after(previous Document, now time.Time) Document {
	if bytes.Equal(previous.PEM, d.PEM) {
		return previous
	}
	digest := sha256.Sum256(d.PEM)
	return Document{d.PEM, now, digest[:]}
}
