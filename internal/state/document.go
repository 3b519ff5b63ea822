package state

import "crypto/sha256"

// Digest returns the SHA-256 of the text.
func (d Document) Digest() []byte {
	sum := sha256.Sum256(d.PEM)
	return sum[:]
}
