package keystore_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/keystore"
)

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
