package keystore_test

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/keystore"
)

var stateByLetter = map[byte]keystore.State{'a': keystore.Accepted, 'p': keystore.Pending, 'r': keystore.Rejected, 'd': keystore.Denied}

// sighted reads words such as "a1X": key 1 is accepted on master X.
func sighted(t *testing.T, words string) (seen []keystore.Sighting) {
	for word := range strings.FieldsSeq(words) {
		seen = append(seen, keystore.Sighting{State: stateByLetter[word[0]], Key: numberedKey(t, int(word[1]-'0')), Master: word[2:]})
	}
	return seen
}

func claimed(t *testing.T, words string) (claims keystore.Claims) {
	for _, s := range sighted(t, words) {
		claims = append(claims, keystore.Claim{Identity: s.Key.Identity, Text: s.Key.Text, State: s.State})
	}
	return claims
}

func TestMerge(t *testing.T) {
	cleaned := numberedKey(t, 9).Identity
	tests := []struct{ name, here, seen, want, dispute string }{
		{"masters agree", "", "a1X a1Y", "a1", ""},
		{"one master has yet to accept", "", "p1X a1Y", "a1", ""},
		{"two accepted keys", "", "a1X a2Y", "d1 d2", "conflict"},
		{"two pending keys", "", "p1X p2Y", "p1 d2", "rival"},
		{"rejected beats accepted on one master", "", "a1X r2X", "r1 r2", "barred"},
		{"rejected on another master", "", "a1X r1Y", "r1", "conflict"},
		{"accepted here, rejected there", "a1", "r1X", "a1", "conflict"},
		{"accepted here, another key there", "a1", "a2X", "a1 d2", "conflict"},
		{"revoked here", "r1", "a1X", "r1", "conflict"},
		{"id rejected here", "r1", "a2X", "r1 d2", "conflict"},
		{"another key waits here", "p2", "a1X", "d2 a1", "rival"},
		{"cleaned here", "", "a9X", "r9", "withdrawn"},
		{"cleaned here, and its successor waits", "p1", "a9X", "p1 r9", "withdrawn"},
		{"cleaned here, waiting there", "", "p9X", "", ""},
		{"a leftover denied file", "", "d1X", "d1", ""},
		{"too many keys", "a1 r2 r3 r4 r5 r6 r7 r8", "p0X", "a1 r2 r3 r4 r5 r6 r7 r8", "full"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			got, disputes := claimed(t, tt.here).Merge(sighted(t, tt.seen), func(identity string) bool { return identity == cleaned })
			assert.Equal(t, claimed(t, tt.want), got)
			var codes []string
			for _, d := range disputes {
				codes = append(codes, d.Code)
			}
			assert.Equal(t, tt.dispute, strings.Join(codes, " "))
		})
	}
}

func TestMergeTakesARespellingForTheSameKey(t *testing.T) {
	key := numberedKey(t, 1)
	got, disputes := keystore.Claims(nil).Merge([]keystore.Sighting{
		{Key: parse(t, strings.ReplaceAll(key.Text, "\n", "\r\n")), State: keystore.Accepted}, {Key: key, State: keystore.Denied},
	}, func(string) bool { return false })
	assert.Equal(t, claimed(t, "a1"), got)
	assert.Empty(t, disputes)
}

func TestMergeKeepsDecisionsAndIsSafeToRepeat(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	cleaned := numberedKey(t, 0).Identity
	wasRemoved := func(identity string) bool { return identity == cleaned }
	for range 500 {
		var here keystore.Claims
		for range 3 {
			words := ""
			for range random.IntN(4) {
				words += string("aprd"[random.IntN(4)]) + strconv.Itoa(random.IntN(4)) + string("XY"[random.IntN(2)]) + " "
			}
			seen := sighted(t, words)
			next, _ := here.Merge(seen, wasRemoved)
			again, _ := next.Merge(seen, wasRemoved)
			require.Equal(t, next, again, words)
			admitted := 0
			for i, claim := range next {
				if i < len(here) && (here[i].State == keystore.Accepted || here[i].State == keystore.Rejected) {
					require.Equal(t, here[i], claim, words)
				}
				if claim.State == keystore.Accepted {
					admitted++
					require.NotEqual(t, cleaned, claim.Identity, words)
					require.Equal(t, 1, admitted, words)
				}
			}
			for _, s := range seen {
				known := slices.ContainsFunc(next, func(c keystore.Claim) bool { return c.Identity == s.Key.Identity })
				require.True(t, known || s.State != keystore.Accepted, "a frontend starts only on known keys: %s", words)
			}
			here = next
		}
	}
}
