package state

import (
	"encoding/binary"
	"iter"
	"slices"
	"strconv"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

// The layout of the store. A NUL ends a name wherever more follows, since no
// name can hold one. Changing any of this needs a new format version, and a step in migrate.go.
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
	crlPagePrefix   = "crl-page/" // issuer id / number
	keysDigestKey   = "keys-digest"
	statePrefix     = "state/"      // state / name
	countPrefix     = "count/"      // state
	issuedPrefix    = "issued/"     // role / name NUL section, issuer id / serial
	serverPrefix    = "server/"     // name or address NUL issuer id / serial
	revokedPrefix   = "revoked/"    // issuer id / length of the serial / serial
	revokedAtPrefix = "revoked-at/" // issuer id

	// The authority's alone.
	historyPrefix    = "trail/"      // name NUL inverted revision
	revokedInPrefix  = "revoked-in/" // issuer id
	tokenPrefix      = "token/"      // token id
	redemptionPrefix = "redemption/" // token id / holder
	renewalPrefix    = "renewal/"    // issuer id / serial of the certificate that was renewed
	sessionPrefix    = "session/"    // SHA-256 of a session token
	loginsPrefix     = "logins/"     // admin
	jobPrefix        = "job/"        // jid
	lapsePrefix      = "lapse/"      // Unix time / the key to delete then
	refusalsPrefix   = "refusals/"   // slot
	leapPrefix       = "clock-leap/" // field
	reloadQueueKey   = "reload-queue"
	rollCallsKey     = "roll-calls"
	lossPrefix       = "loss/"      // name NUL loss id
	forgottenPrefix  = "forgotten/" // frontend NUL loss id
	lossCountKey     = "loss-count"
	handedOverPrefix = "handed-over/" // frontend, whose value is an epoch id
	withdrawalPrefix = "withdrawal/"  // epoch id / "name" or "glob" / kind / name

	seenPrefix    = "seen/"    // kind / name
	watchedPrefix = "watched/" // kind
	// tokenRetireKey holds the shortest retire_after that any token has had.
	tokenRetireKey = "token-retire-after"

	policyKey         = "policy"
	policyDigestKey   = "policy-digest"
	attemptPrefix     = "attempt/"     // kind / slot
	amendmentPrefix   = "amendment/"   // name
	reservedPrefix    = "reserved/"    // name, whose value is a Unix time
	compromisedPrefix = "compromised/" // key identity
	// compromisedIndexedKey is present once that table covers what an earlier release revoked.
	compromisedIndexedKey = "compromised-indexed"
	// cutOffDoneKey is present once the hosts of every CA that has left are marked as revoked.
	cutOffDoneKey = "cut-off-done"
)

// present is the value of an index entry.
var present = []byte{1}

func stateKey(s pb.State, name string) string { return statePrefix + strconv.Itoa(int(s)) + "/" + name }

func countKey(s pb.State) string { return countPrefix + strconv.Itoa(int(s)) }

// Count returns how many names have something in a state.
func (v *View) Count(s pb.State) uint64 { return v.number(countKey(s)) }

func (v *View) number(key string) uint64 { return decodeNumber(v.r.Get(key)) }

func decodeNumber(value []byte) uint64 {
	if len(value) == word {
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

// Range selects names in order, for reading a page at a time.
type Range struct {
	// Prefix is what the names start with.
	Prefix string
	// After is the last name of the page before.
	After string
	// States, unless empty, keeps the names that have something in one of them.
	States []pb.State
	Limit  int
}

// NamesInRange returns a page of the names that have something in one of r.States.
func (v *View) NamesInRange(r Range) []string { return v.names(hostPrefix, r) }

// names returns the names of a range among the records under a prefix.
func (v *View) names(records string, r Range) []string {
	if len(r.States) == 0 {
		return v.page(records, r)
	}
	var names []string
	for _, s := range r.States {
		names = append(names, v.page(stateKey(s, ""), r)...)
	}
	slices.Sort(names)
	names = slices.Compact(names)
	return names[:min(len(names), r.Limit)]
}

func (v *View) page(table string, r Range) []string {
	var names []string
	v.expect(r.Limit)
	for name := range v.suffixes(table, r.Prefix, r.After) {
		if names = append(names, name); len(names) == r.Limit {
			break
		}
	}
	return names
}

// readRange returns a page of the records in a table, without a query for each.
func readRange[T any, M message[T]](v *View, table string, r Range) []M {
	var records []M
	if len(r.States) > 0 {
		keys := v.names(table, r)
		for i, name := range keys {
			keys[i] = table + name
		}
		v.prefetch(keys)
		for _, key := range keys {
			records = append(records, get[T, M](v, key))
		}
		return records
	}
	v.expect(r.Limit)
	for key, value := range v.r.Scan(table+r.Prefix, table+r.After) {
		if records = append(records, decode[T, M](v, key, value)); len(records) == r.Limit {
			break
		}
	}
	return records
}

func (v *View) prefetch(keys []string) {
	if remote, ok := v.r.(store.Prefetcher); ok {
		remote.Prefetch(keys)
	}
}

func (v *View) expect(keys int) {
	if remote, ok := v.r.(store.Prefetcher); ok {
		remote.Expect(keys)
	}
}

// fewKeys is how many keys under one prefix are compared rather than narrowed down further.
const fewKeys = 16

// MinionSpellings returns the Salt ids that are name in any letter case.
func (v *View) MinionSpellings(name string) []string {
	return v.spellings(minionPrefix, "", netaddr.FoldCase(name))
}

// CertnameSpellings returns the certnames that are name in any letter case, and
// have had a certificate. Only an import brings any that are not in lower case.
func (v *View) CertnameSpellings(name string) []string {
	return v.spellings(holderTable(pb.Role_ROLE_AGENT), "", netaddr.FoldCase(name))
}

// spellings returns the names in a table that start with prefix and fold to
// folded. It needs no index of its own: it follows each letter in both cases,
// for as long as many keys start that way, which takes at most two short reads
// for each letter of a spelling in use.
func (v *View) spellings(table, prefix, folded string) []string {
	rest := folded[len(prefix):]
	letter := strings.IndexFunc(rest, func(r rune) bool { return 'a' <= r && r <= 'z' })
	if letter < 0 {
		// The name itself sorts before all that start with it.
		found, _ := v.firstSpellings(table, prefix+rest, folded, 1)
		return found
	}
	prefix += rest[:letter]
	if found, all := v.firstSpellings(table, prefix, folded, fewKeys); all {
		return found
	}
	lower := rest[letter : letter+1]
	return append(v.spellings(table, prefix+strings.ToUpper(lower), folded), v.spellings(table, prefix+lower, folded)...)
}

// firstSpellings looks at the first keys under a prefix, and reports whether it has seen all.
func (v *View) firstSpellings(table, prefix, folded string, limit int) (found []string, all bool) {
	v.expect(limit)
	for entry := range v.suffixes(table, prefix, "") {
		if name, _, _ := strings.Cut(entry, "\x00"); netaddr.FoldCase(name) == folded && (len(found) == 0 || found[len(found)-1] != name) {
			found = append(found, name)
		}
		if limit--; limit == 0 {
			return found, false
		}
	}
	return found, true
}
