//go:build unix

package token_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/subprocess"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

func TestIdentityCommand(t *testing.T) {
	t.Setenv("FLEETPKI_PASSPHRASE", "secret")
	const jwt = "eyJhbGciOiJFUzI1NiJ9.eyJzdWIiOiJ4In0.c2lnbmF0dXJl"
	run := func(line string) (string, error) {
		return token.IdentityCommand{Line: line, Limit: time.Minute}.Run(t.Context(), "wanted")
	}
	got, err := run(`echo noise >&2; printf '\357\273\277a.%s.c%s\r\n' "$FLEETPKI_AUDIENCE" "$FLEETPKI_PASSPHRASE"`)
	require.NoError(t, err)
	assert.Equal(t, "a.wanted.c", got)
	for line, reason := range map[string]string{
		"true":                                 "0 bytes that are no JWT",
		`echo '{"token": "` + jwt + `"}'`:      "no JWT",
		"yes":                                  "more than the 16384 bytes",
		"echo " + jwt + "; exit 3":             "exit status 3",
		"echo denied: " + jwt + " >&2; exit 1": "denied: [a JWT]",
	} {
		_, err := run(line)
		require.ErrorContains(t, err, reason)
		assert.NotContains(t, err.Error(), jwt)
	}
	_, err = token.IdentityCommand{Line: "sleep 600", Limit: time.Millisecond}.Run(t.Context(), "")
	require.ErrorIs(t, err, subprocess.ErrTimeout)
}

func TestAnAudienceStandsForOneFleetKindNameAndKey(t *testing.T) {
	t.Parallel()
	key, pin, seen := []byte("key"), [32]byte{}, map[string]bool{}
	for _, audience := range []string{
		token.PuppetClaim("web1", key).Audience(pin), token.PuppetClaim("web1", key).Audience([32]byte{1}), token.SaltClaim("web1", key).Audience(pin),
		token.PuppetClaim("web2", key).Audience(pin), token.PuppetClaim("web1", []byte("other")).Audience(pin),
	} {
		assert.Regexp(t, `^fleetpki-host-[0-9a-f]{64}$`, audience)
		seen[audience] = true
	}
	assert.Len(t, seen, 5)
}
