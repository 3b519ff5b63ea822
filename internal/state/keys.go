package state

import (
	"encoding/binary"
	"fmt"
	"iter"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// The layout of the store. A NUL ends a name wherever more follows, since no
// name can hold one. Changing any of this needs a new format version.
const (
	// Public records.
	chainKey         = "chain"
	hostPrefix       = "host/"        // name
	issuancePrefix   = "issuance/"    // issuer id / serial
	minionPrefix     = "minion/"      // id
	masterPrefix     = "salt-master/" // frontend
	masterSigningKey = "salt-signing"
	epochKey         = "epoch"
	waiverPrefix     = "waiver/" // epoch id / loss id

	// Derived from the public records, on the authority and on replicas.
	crlsKey         = "crls"
	keysDigestKey   = "keys-digest"
	statePrefix     = "state/"      // state / name
	countPrefix     = "count/"      // state
	holderPrefix    = "holder/"     // role / name NUL issuer id / serial
	serverPrefix    = "server/"     // name or address NUL issuer id / serial
	revokedPrefix   = "revoked/"    // issuer id / length of the serial / serial
	revokedAtPrefix = "revoked-at/" // issuer id

	// The authority's alone.
	historyPrefix    = "history/"    // name NUL revision
	tokenPrefix      = "token/"      // token id
	redemptionPrefix = "redemption/" // token id / holder
	renewalPrefix    = "renewal/"    // issuer id / serial of the certificate that was renewed
	sessionPrefix    = "session/"    // SHA-256 of a salt-api token
	jobPrefix        = "job/"        // jid
	lapsePrefix      = "lapse/"      // Unix time / the key to delete then
	refusalsPrefix   = "refusals/"   // slot
	leapPrefix       = "clock-leap/" // field
	reloadQueueKey   = "reload-queue"
	lossPrefix       = "loss/"      // name NUL loss id
	forgottenPrefix  = "forgotten/" // frontend NUL loss id
	lossCountKey     = "loss-count"
	handedOverPrefix = "handed-over/" // frontend, whose value is an epoch id
	withdrawalPrefix = "withdrawal/"  // epoch id / "name" or "glob" / kind / name
)

// present is the value of an index entry.
var present = []byte{1}

func stateKey(s pb.State, name string) string { return fmt.Sprintf("%s%d/%s", statePrefix, s, name) }

func countKey(s pb.State) string { return fmt.Sprintf("%s%d", countPrefix, s) }

// Count returns how many names have something in a state.
func (v *View) Count(s pb.State) uint64 { return v.number(countKey(s)) }

func (v *View) number(key string) uint64 {
	if value := v.r.Get(key); len(value) == 8 {
		return binary.BigEndian.Uint64(value)
	}
	return 0
}

func (tx *Tx) putNumber(key string, n uint64) { tx.w.Put(key, binary.BigEndian.AppendUint64(nil, n)) }

// reindex moves a name from the states that it was in to those that it is in.
func (tx *Tx) reindex(name string, was, is []pb.State) {
	for _, s := range was {
		if !slices.Contains(is, s) {
			tx.w.Delete(stateKey(s, name))
			tx.putNumber(countKey(s), tx.Count(s)-1)
		}
	}
	for _, s := range is {
		if !slices.Contains(was, s) {
			tx.w.Put(stateKey(s, name), present)
			tx.putNumber(countKey(s), tx.Count(s)+1)
		}
	}
}

// suffixes yields the keys of a table, without the table's own prefix.
func (v *View) suffixes(table, prefix, after string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for key := range v.r.Scan(table+prefix, table+after) {
			if !yield(strings.TrimPrefix(key, table)) {
				return
			}
		}
	}
}

// NamesIn returns every name that has something in a state.
func (v *View) NamesIn(s pb.State) []string {
	return slices.Collect(v.suffixes(stateKey(s, ""), "", ""))
}
