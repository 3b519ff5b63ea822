package state

import (
	"crypto/sha256"
	"fmt"
	"hash/crc32"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// These records are outside the log, and so never reach a frontend.

// PolicyText returns the policy file, or nil if none was ever set.
func (v *View) PolicyText() []byte { return slices.Clone(v.r.Get(policyKey)) }

// PolicyDigest returns the SHA-256 of that file in hex, which costs far less to read.
func (v *View) PolicyDigest() string { return string(v.r.Get(policyDigestKey)) }

// PutPolicy replaces the policy file.
func (tx *Tx) PutPolicy(text []byte) {
	tx.w.Put(policyKey, text)
	tx.w.Put(policyDigestKey, fmt.Appendf(nil, "%x", sha256.Sum256(text)))
}

// attemptSlots bounds what hosts that were not admitted can store. A name gives way to a later one with its slot.
const attemptSlots = 8192

func attemptKey(kind pb.Kind, name string) string {
	return fmt.Sprintf("%s%d/%d", attemptPrefix, kind, crc32.ChecksumIEEE([]byte(name))%attemptSlots)
}

// Attempt returns what a name last showed when no rule admitted it, or nil.
func (v *View) Attempt(kind pb.Kind, name string) *pb.Attempt {
	if attempt := get[pb.Attempt](v, attemptKey(kind, name)); attempt.GetName() == name {
		return attempt
	}
	return nil
}

// PutAttempt stores one.
func (tx *Tx) PutAttempt(kind pb.Kind, attempt *pb.Attempt) {
	tx.put(attemptKey(kind, attempt.GetName()), attempt)
}

// Amendment returns what an admin has set for a host's next renewal, or nil.
func (v *View) Amendment(name string) *pb.Amendment {
	return get[pb.Amendment](v, amendmentPrefix+name)
}

// PutAmendment stores that, or with nil drops it.
func (tx *Tx) PutAmendment(name string, amendment *pb.Amendment) {
	if amendment == nil {
		tx.w.Delete(amendmentPrefix + name)
		return
	}
	tx.put(amendmentPrefix+name, amendment)
}
