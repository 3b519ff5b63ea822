package ca_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

func TestCheckName(t *testing.T) {
	for _, name := range []string{"web1", "a_b.example.test", "12345", "192.0.2.1", "ca.example.test", strings.Repeat("a", 242)} {
		require.NoError(t, ca.CheckName(name))
	}
	for name, cause := range map[string]string{
		"": "empty label", "web1.": "empty label", "a..b": "empty label", "../x": "'/'",
		"Web1": "upper-case", "-web": "starts with a hyphen", "web-.test": "ends in a hyphen",
		"*": "'*'", "web 1": "' '", "web1\n": `'\n'`, "zürich": "'ü'", "ca": "the CA itself",
		strings.Repeat("a", 243): "243 bytes",
	} {
		err := ca.CheckName(name)
		require.ErrorIs(t, err, ca.ErrInvalidName, "%q", name)
		assert.ErrorContains(t, err, cause)
	}
}

func TestCheckAltName(t *testing.T) {
	for _, name := range []string{"Puppet.Example.Test", "ca", "192.0.2.1", "2001:db8::1"} {
		require.NoError(t, ca.CheckAltName(name))
	}
	// The Kelvin sign folds to "k" in Unicode.
	for _, name := range []string{"", "*.example.test", "puppet:8140", "https://puppet", "a,b", "\u212aube"} {
		assert.ErrorIs(t, ca.CheckAltName(name), ca.ErrInvalidName, "%q", name)
	}
}

func TestSortAltNames(t *testing.T) {
	names := ca.SortAltNames([]string{"2001:DB8:0::1", "Puppet", "web1", "puppet", "2001:db8::1"})
	assert.Equal(t, []string{"DNS:puppet", "DNS:web1", "IP:2001:db8::1"}, names.Labelled())
	assert.Equal(t, []string{"puppet", "2001:db8::1"}, names.Besides("web1").Plain())
	assert.NotNil(t, ca.AltNames{}.Labelled(), "`puppetserver ca` crashes on null")
}
