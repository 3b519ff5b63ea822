// Package bootstrap enrols the host that it runs on, and leaves the files that a
// stock Puppet agent or Salt minion expects. It believes only what the pinned
// CA vouches for, since any node certificate can front a server.
package bootstrap

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

// Options are what both kinds of enrolment need.
type Options struct {
	// Server is the HOST:PORT of the Puppet API of the authority or a frontend.
	Server string
	// Root is the pin of the fleet's CA.
	Root [sha256.Size]byte
	// Token is nil if an admin or autosign is to decide.
	Token *token.Token
	// Name is the certname or minion id, which the caller has checked.
	Name string
	// Dir is the ssldir or pki_dir.
	Dir string
	// KeyType must be RSA, and matters only if Dir holds no key.
	KeyType ca.KeyType
	// Timeout bounds the wait for the server and for a decision.
	Timeout time.Duration
	// Notef shows one line of progress.
	Notef func(format string, args ...any)
}

// Result describes an enrolled host.
type Result struct {
	// Fingerprint is of the certificate or Salt key, as `fleetpki list` shows it.
	Fingerprint string
	// Written are the files that changed, and SetAside the new paths of those that were in the way.
	Written, SetAside []string
	// MasterSigning means that master_sign.pub holds the fleet's key.
	MasterSigning bool
	// MasterKey is the fingerprint of minion_master.pub, if the master's own key was pinned instead.
	MasterKey string
}

// ParseFingerprint reads a pin: hex in either case, with or without colons.
func ParseFingerprint(text string) ([sha256.Size]byte, error) {
	digest, err := hex.DecodeString(strings.ReplaceAll(strings.TrimSpace(text), ":", ""))
	if err != nil || len(digest) != sha256.Size {
		return [sha256.Size]byte{}, errors.New("give the 64 hex digits that `fleetpki ca fingerprint` prints")
	}
	return [sha256.Size]byte(digest), nil
}
