package catalog

import (
	"hash/maphash"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/glob"
)

// A sketch is a Bloom filter of some texts of a row. A search that finds few hosts then reads few texts.
type (
	nameSketch   [2]uint64
	memberSketch uint64
)

var sketchSeed = maphash.MakeSeed()

// add takes members of a row's sets, of which an empty one says nothing. Nearly all rows may have
// the same ones, so each takes four bits: with one, a search would now and then fit them all.
func (s *memberSketch) add(texts ...string) {
	for _, text := range texts {
		if sum := maphash.String(sketchSeed, text); text != "" {
			*s |= 1<<(sum%64) | 1<<(sum>>8%64) | 1<<(sum>>16%64) | 1<<(sum>>24%64)
		}
	}
}

// add takes each three bytes of a name that follow one another, so that it covers any part of that too.
func (s *nameSketch) add(name string) {
	for i := range max(0, len(name)-2) {
		bit := maphash.String(sketchSeed, name[i:i+3]) % 128
		s[bit/64] |= 1 << (bit % 64)
	}
}

// addSearch takes what each name that a search finds must have.
func (s *nameSketch) addSearch(search string) {
	if search = strings.ToLower(search); strings.Contains(search, "[") {
		search = glob.Prefix(search)
	}
	for literal := range strings.FieldsFuncSeq(search, func(r rune) bool { return r == '*' || r == '?' }) {
		s.add(literal)
	}
}

func (s *nameSketch) covers(other *nameSketch) bool { return other[0]&^s[0]|other[1]&^s[1] == 0 }

func (s memberSketch) covers(other memberSketch) bool { return other&^s == 0 }
