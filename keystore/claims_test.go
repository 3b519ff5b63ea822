package keystore_test

import (
	"flag"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/fleetpki/fleetpki/keystore"
)

// claimsOf builds claims from one letter per state: numbered keys in order,
// with "-" for a number that is left out.
func claimsOf(t *testing.T, letters string) keystore.Claims {
	t.Helper()
	states := map[rune]keystore.State{'P': keystore.Pending, 'A': keystore.Accepted, 'R': keystore.Rejected, 'D': keystore.Denied}
	claims := keystore.Claims{}
	for i, letter := range letters {
		if letter != '-' {
			key := numberedKey(t, i)
			claims = append(claims, keystore.Claim{Identity: key.Identity, Text: key.Text, State: states[letter]})
		}
	}
	return claims
}

func TestDecisions(t *testing.T) {
	type decision func(keystore.Claims) (keystore.Claims, error)
	offer := func(i int) decision {
		key := numberedKey(t, i)
		return func(c keystore.Claims) (keystore.Claims, error) { return c.Offer(key) }
	}
	by := func(decide func(keystore.Claims, string) (keystore.Claims, error), fingerprint string) decision {
		return func(c keystore.Claims) (keystore.Claims, error) { return decide(c, fingerprint) }
	}
	accept, reject := keystore.Claims.Accept, keystore.Claims.Reject
	revoke, remove := keystore.Claims.Revoke, keystore.Claims.Remove
	first, second := keystore.Fingerprint(numberedKey(t, 0).Text), keystore.Fingerprint(numberedKey(t, 1).Text)

	tests := []struct {
		name, before string
		decide       decision
		want         string // the claims afterwards, or part of the error
		err          error
	}{
		{"new minion", "", offer(0), "P", nil},
		{"minion retries", "P", offer(0), "P", nil},
		{"rejected minion retries", "R", offer(0), "R", nil},
		{"two hosts share an id", "P", offer(1), "PD", nil},
		{"host rebuilt", "A", offer(1), "AD", nil},
		{"new key under a rejected id", "R", offer(1), "RD", nil},
		{"denied minion retries once the id is free", "-D", offer(1), "-P", nil},
		{"flood of keys", "ADDDDDDD", offer(8), "fleetpki clean", keystore.ErrTooManyKeys},
		{"known key under a full id", "ADDDDDDD", offer(0), "ADDDDDDD", nil},

		{"accept", "P", by(accept, ""), "A", nil},
		{"accept by a fingerprint with a label", "P", by(accept, "(SHA256) "+strings.ToUpper(first)), "A", nil},
		{"accept twice", "RA", by(accept, ""), "RA", nil},
		{"accept after the rival was rejected", "PR", by(accept, ""), "AR", nil},
		{"accept among rivals", "PD", by(accept, ""), second + " (denied)", keystore.ErrConflict},
		{"accept a rebuilt host blindly", "AD", by(accept, ""), "--fingerprint", keystore.ErrConflict},
		{"accept under a rejected id blindly", "RD", by(accept, ""), "--fingerprint", keystore.ErrConflict},
		{"accept a rejected key blindly", "R", by(accept, ""), "only with --fingerprint", keystore.ErrNoKey},
		{"accept an unknown id", "", by(accept, ""), "none has been offered", keystore.ErrNoKey},
		{"accept a rebuilt host", "ADD", by(accept, second), "RAR", nil},
		{"keep the accepted key", "AD", by(accept, first), "AR", nil},
		{"accept a rejected key", "R", by(accept, first), "A", nil},
		{"accept by identity", "PD", by(accept, numberedKey(t, 1).Identity), "RA", nil},
		{"accept by bare capitals", "P", by(accept, strings.ToUpper(strings.ReplaceAll(first, ":", ""))), "A", nil},
		{"accept a key that was swapped", "P", by(accept, second), first, keystore.ErrKeyChanged},
		{"accept by part of a fingerprint", "P", by(accept, first[:23]), first, keystore.ErrKeyChanged},
		{"accept by a blank fingerprint", "P", by(accept, " "), first, keystore.ErrKeyChanged},

		{"reject all that wait", "PD", by(reject, ""), "RR", nil},
		{"reject an impostor", "AD", by(reject, ""), "AR", nil},
		{"reject one of two", "PD", by(reject, second), "PR", nil},
		{"reject twice", "AR", by(reject, second), "AR", nil},
		{"reject an accepted minion that once had a rival", "AR", by(reject, ""), "fleetpki revoke", keystore.ErrNoKey},
		{"reject an accepted minion", "A", by(reject, ""), "fleetpki revoke", keystore.ErrNoKey},
		{"reject the accepted key", "AD", by(reject, first), "fleetpki revoke", keystore.ErrNoKey},

		{"revoke", "AD", by(revoke, ""), "RD", nil},
		{"revoke twice", "RD", by(revoke, ""), "RD", nil},
		{"revoke a key already replaced", "RA", by(revoke, first), "RA", nil},
		{"revoke a waiting minion", "P", by(revoke, ""), "fleetpki reject", keystore.ErrNoKey},
		{"revoke the rival", "AD", by(revoke, second), "fleetpki reject", keystore.ErrNoKey},

		{"remove all", "ARD", by(remove, ""), "", nil},
		{"remove one", "ARD", by(remove, second), "A-D", nil},
		{"remove a key that is gone", "A", by(remove, second), first, keystore.ErrKeyChanged},
		{"remove an unknown id", "", by(remove, ""), "none has been offered", keystore.ErrNoKey},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			got, err := tt.decide(claimsOf(t, tt.before))
			require.ErrorIs(t, err, tt.err)
			if tt.err != nil {
				require.ErrorContains(t, err, tt.want)
				return
			}
			require.Equal(t, claimsOf(t, tt.want), got)
		})
	}
}

func TestOfferInAnotherSpelling(t *testing.T) {
	tests := []struct {
		name            string
		state           keystore.State
		stored, offered string
		replaced        bool
	}{
		{"Windows minion upgraded", keystore.Accepted, "spki-crlf", "spki-no-final-newline", true},
		{"CRLF would lock the minion out", keystore.Accepted, "spki", "spki-crlf", false},
		{"same file on a master", keystore.Accepted, "spki", "spki-extra-final-newlines", false},
		{"unreadable copy", keystore.Accepted, "spki", "spki-indented", false},
		{"old minion keeps its label", keystore.Accepted, "rsa-label-spki-der", "spki", false},
		{"repaired while waiting", keystore.Pending, "spki-indented", "spki", true},
		{"upgraded while waiting", keystore.Pending, "spki-crlf", "spki", true},
		{"a copy came first", keystore.Denied, "spki-wrap-76", "spki-crlf", true},
		{"spoiled while waiting", keystore.Pending, "spki", "spki-wrap-76", false},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			stored, offered := parse(t, fixture(t, "keys/"+tt.stored+".pub")), parse(t, fixture(t, "keys/"+tt.offered+".pub"))
			before := append(claimsOf(t, "R"), keystore.Claim{Identity: stored.Identity, Text: stored.Text, State: tt.state})
			want := slices.Clone(before)
			if tt.replaced {
				want[1].Text = offered.Text
			}
			got, err := before.Offer(offered)
			require.NoError(t, err)
			require.Equal(t, want, got)
		})
	}
}

func TestOfferRefusesAnUnparsedKey(t *testing.T) {
	_, err := keystore.Claims{}.Offer(keystore.Key{Text: "text", Identity: "00"})
	require.ErrorIs(t, err, keystore.ErrInvalidKey)
}

func TestSharedFingerprintNeedsAnIdentity(t *testing.T) {
	claims := claimsOf(t, "PD")
	for i := range claims {
		claims[i].Text = strings.ReplaceAll(claims[i].Text, "\n", " ")
	}
	_, err := claims.Accept(keystore.Fingerprint(claims[0].Text))
	require.ErrorIs(t, err, keystore.ErrConflict)
	require.ErrorContains(t, err, claims[0].Identity)
	require.ErrorContains(t, err, claims[1].Identity)
}

func TestMirrorAndConflict(t *testing.T) {
	const none = -1
	tests := []struct {
		claims   string
		mirrored int
		conflict bool
	}{
		{"", none, false},
		{"P", none, false},
		{"PD", none, true},
		{"RP", none, false},
		{"RA", 1, false},
		{"AD", 0, true},
		{"R", 0, false},
		{"DR", 1, true},
	}
	for _, tt := range tests {
		claims := claimsOf(t, tt.claims)
		require.Equal(t, tt.conflict, claims.Conflict(), tt.claims)
		got, ok := claims.Mirror()
		require.Equal(t, tt.mirrored != none, ok, tt.claims)
		if ok {
			require.Equal(t, claims[tt.mirrored], got, tt.claims)
		}
	}
}

func TestAnyHistoryKeepsTheInvariants(t *testing.T) {
	// Runs repeat unless -rapid.seed asks for another history.
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == "0" {
		require.NoError(t, seed.Value.Set("1"))
	}
	var keys []keystore.Key
	for i := range 10 {
		key := numberedKey(t, i)
		keys = append(keys, key)
		for _, lineEnd := range []string{"\r\n", " \n", " "} {
			keys = append(keys, parse(t, strings.ReplaceAll(key.Text, "\n", lineEnd)))
		}
	}

	rapid.Check(t, func(t *rapid.T) {
		var claims keystore.Claims
		apply := func(t *rapid.T, decide func(keystore.Claims) (keystore.Claims, error)) {
			before := slices.Clone(claims)
			next, err := decide(claims)
			require.Equal(t, before, claims, "the receiver changed")
			if err != nil {
				return
			}
			if again, err := decide(next); err == nil {
				require.Equal(t, next, again, "repeating a decision changed something")
			}
			claims = next
		}
		decision := func(decide func(keystore.Claims, string) (keystore.Claims, error)) func(*rapid.T) {
			return func(t *rapid.T) {
				choices := []string{""}
				for _, claim := range claims {
					choices = append(choices, claim.Identity, keystore.Fingerprint(claim.Text))
				}
				fingerprint := rapid.SampledFrom(choices).Draw(t, "fingerprint")
				apply(t, func(c keystore.Claims) (keystore.Claims, error) { return decide(c, fingerprint) })
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"offer": func(t *rapid.T) {
				for _, key := range rapid.SliceOfN(rapid.SampledFrom(keys), 1, 6).Draw(t, "keys") {
					before, _ := claims.Accepted()
					apply(t, func(c keystore.Claims) (keystore.Claims, error) { return c.Offer(key) })
					after, _ := claims.Accepted()
					require.Equal(t, before.Identity, after.Identity, "an offer changed who is admitted")
					if !strings.Contains(before.Text, "\r") {
						require.Equal(t, before.Text, after.Text, "an offer locked the minion out")
					}
				}
			},
			"accept": decision(keystore.Claims.Accept),
			"reject": decision(keystore.Claims.Reject),
			"revoke": decision(keystore.Claims.Revoke),
			"remove": decision(keystore.Claims.Remove),
			"":       func(t *rapid.T) { checkInvariants(t, claims) },
		})
	})
}

func checkInvariants(t *rapid.T, claims keystore.Claims) {
	require.LessOrEqual(t, len(claims), 8)
	count, seen := map[keystore.State]int{}, map[string]bool{}
	for _, claim := range claims {
		count[claim.State]++
		require.False(t, seen[claim.Identity], "one key is listed twice")
		seen[claim.Identity] = true
		key, err := keystore.ParseKey([]byte(claim.Text))
		require.NoError(t, err)
		require.Equal(t, claim.Identity, key.Identity)
	}
	require.LessOrEqual(t, count[keystore.Accepted]+count[keystore.Pending], 1, "two keys hold the id")

	mirrored, _ := claims.Mirror()
	require.Equal(t, count[keystore.Accepted] == 1, mirrored.State == keystore.Accepted)
	if mirrored.State == keystore.Rejected {
		require.Zero(t, count[keystore.Pending], "a waiting minion is shut out")
	}
}

func TestCheckID(t *testing.T) {
	for _, id := range []string{"web1", "Web 1", "*", "a,b", "-x", ".hidden", "a\nb", "узел1", "...", strings.Repeat("n", 255)} {
		require.NoError(t, keystore.CheckID(id))
	}
	for id, cause := range map[string]string{
		"":                       "is empty",
		".":                      "names a directory",
		"..":                     "names a directory",
		"../x":                   `"../x" contains a slash`,
		`a\b`:                    "backslash",
		"a\x00b":                 "NUL",
		"caf\xe9":                "UTF-8",
		".key_cache":             "key cache",
		strings.Repeat("я", 128): "256 bytes",
	} {
		err := keystore.CheckID(id)
		require.ErrorIs(t, err, keystore.ErrInvalidID)
		require.ErrorContains(t, err, cause)
	}
}
