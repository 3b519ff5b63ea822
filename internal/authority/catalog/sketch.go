package catalog

import (
	"hash/maphash"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/glob"
)

// sketch is a Bloom filter of the texts of a row. A search that finds few hosts then reads few rows.
type sketch struct {
	name    [2]uint64
	members uint64
}

var sketchSeed = maphash.MakeSeed()

// add takes members of a row's sets, of which an empty one says nothing. Nearly all rows may have
// the same ones, so each takes four bits: with one, a search would now and then fit them all.
func (s *sketch) add(texts ...string) {
	for _, text := range texts {
		if sum := maphash.String(sketchSeed, text); text != "" {
			s.members |= 1<<(sum%64) | 1<<(sum>>8%64) | 1<<(sum>>16%64) | 1<<(sum>>24%64)
		}
	}
}

// addParts takes each three bytes of a name that follow one another, so that it covers any part of that too.
func (s *sketch) addParts(name string) {
	for i := range max(0, len(name)-2) {
		bit := maphash.String(sketchSeed, name[i:i+3]) % 128
		s.name[bit/64] |= 1 << (bit % 64)
	}
}

// addSearch takes what each name that a search finds must have.
func (s *sketch) addSearch(search string) {
	if search = strings.ToLower(search); strings.Contains(search, "[") {
		search = glob.Prefix(search)
	}
	for literal := range strings.FieldsFuncSeq(search, func(r rune) bool { return r == '*' || r == '?' }) {
		s.addParts(literal)
	}
}

func (s *sketch) covers(other *sketch) bool {
	return other.name[0]&^s.name[0]|other.name[1]&^s.name[1]|other.members&^s.members == 0
}
