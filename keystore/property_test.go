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
