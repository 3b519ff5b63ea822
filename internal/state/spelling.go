package state

import (
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// fewKeys is how many keys under one prefix are compared rather than narrowed down further.
const fewKeys = 16

// FoldCase puts a name's ASCII letters in lower case, as DNS compares them.
// Other letters stay, so that no look-alike folds into a host's name.
func FoldCase(name string) string {
	folded := []byte(name)
	for i, b := range folded {
		if 'A' <= b && b <= 'Z' {
			folded[i] += 'a' - 'A'
		}
	}
	return string(folded)
}

// MinionSpellings returns the Salt ids that are name in any letter case.
func (v *View) MinionSpellings(name string) []string {
	return v.spellings(minionPrefix, "", FoldCase(name))
}

// CertnameSpellings returns the certnames that are name in any letter case, and
// have had a certificate. Only an import brings any that are not in lower case.
func (v *View) CertnameSpellings(name string) []string {
	return v.spellings(holderTable(pb.Role_ROLE_AGENT), "", FoldCase(name))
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
		if name, _, _ := strings.Cut(entry, "\x00"); FoldCase(name) == folded && (len(found) == 0 || found[len(found)-1] != name) {
			found = append(found, name)
		}
		if limit--; limit == 0 {
			return found, false
		}
	}
	return found, true
}
