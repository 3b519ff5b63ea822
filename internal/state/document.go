package state

import (
	"crypto/sha256"
	"sync"
	"time"
)

// Document is a text that clients fetch, with the time from which this process served it.
type Document struct {
	PEM   []byte
	Since time.Time
	// Digest returns the SHA-256 of the text, which it works out once. Only the documents of a Trust have it.
	Digest func() []byte
}

func newDocument(text []byte) Document {
	return Document{PEM: text, Digest: sync.OnceValue(func() []byte {
		sum := sha256.Sum256(text)
		return sum[:]
	})}
}
