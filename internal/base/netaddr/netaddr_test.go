package netaddr

import (
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSplitTakesOnlyAPortThatCanBeDialled(t *testing.T) {
	for text, want := range map[string]string{
		"ca": "ca:8140", "ca:1": "ca:1", "ca:65535": "ca:65535", "::1": "[::1]:8140", "[::1]": "[::1]:8140", "[::1]:80": "[::1]:80",
	} {
		host, port, ok := Split(text, "8140")
		assert.True(t, ok, text)
		assert.Equal(t, want, net.JoinHostPort(host, port))
	}
	for _, text := range []string{"ca:0", "ca:00", "ca:65536", "ca:", "ca:https", "ca:-1", "ca:+1"} {
		_, _, ok := Split(text, "8140")
		assert.False(t, ok, text)
	}
	_, _, ok := Split("ca", "")
	assert.False(t, ok, "there is no default port")
}

func TestNoLookAlikeFoldsIntoASCII(t *testing.T) {
	assert.Equal(t, "web-1.example.com", FoldCase("WEB-1.Example.com"))
	assert.Equal(t, "\u212aube\xff", FoldCase("\u212aUBE\xff"), "the Kelvin sign is no k")
}
