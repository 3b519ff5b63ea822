package ca_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

func TestSameFingerprint(t *testing.T) {
	printed := ca.Fingerprint([]byte("abc"))
	assert.Equal(t, "BA:78:16:BF:8F:01:CF:EA:41:41:40:DE:5D:AE:22:23:B0:03:61:A3:96:17:7A:9C:B4:10:FF:61:F2:00:15:AD", printed)
	tests := []struct {
		name, pasted string
		want         bool
	}{
		{"from puppetserver ca list", "(SHA256)  " + printed, true},
		{"from openssl x509", "sha256 Fingerprint=" + printed + "\n", true},
		{"from sha256sum", strings.ToLower(strings.ReplaceAll(printed, ":", "")), true},
		{"only the start", printed[:23], false},
		{"another key", ca.Fingerprint(nil), false},
		{"unset variable", "", false},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			assert.Equal(t, tt.want, ca.SameFingerprint(tt.pasted, printed))
			assert.Equal(t, tt.want, ca.SameFingerprint(printed, tt.pasted))
		})
	}
	assert.False(t, ca.SameFingerprint("", ""))
}

func TestExtensionNames(t *testing.T) {
	for want, members := range map[string][]int{
		"pp_uuid": {1, 1}, "pp_owner": {1, 26}, "pp_authorization": {3, 1}, "pp_cli_auth": {3, 39},
		"1.3.6.1.4.1.34380.1.1.0": {1, 0}, "1.3.6.1.4.1.34380.1.1.27": {1, 27},
		"1.3.6.1.4.1.34380.1.2.13": {2, 13}, "1.3.6.1.4.1.34380.1.3.1.39": {3, 1, 39},
	} {
		assert.Equal(t, want, ca.Extension{OID: puppetOID(members...)}.Name())
	}
}

func TestHasCLIAuth(t *testing.T) {
	has := func(e ca.Extension) bool { return ca.Subject{Extensions: []ca.Extension{e}}.HasCLIAuth() }
	assert.True(t, has(ca.CLIAuth()))
	assert.False(t, has(ca.Extension{OID: ca.CLIAuth().OID, Value: "false"}))
	assert.False(t, has(ca.Extension{OID: puppetOID(1, 39), Value: "true"}))
}

func TestKeyTypes(t *testing.T) {
	for _, keyType := range []ca.KeyType{ca.ECP256, ca.ECP384, ca.RSA2048} {
		assert.Equal(t, keyType, ca.KeyTypeOf(threeKeys(t, keyType)[0].Public()))
	}
	parsed, err := ca.ParseKeyType("RSA-4096")
	require.NoError(t, err)
	assert.Equal(t, ca.RSA4096, parsed)

	_, err = ca.KeyType("rsa-1024").Generate()
	assert.ErrorContains(t, err, "use ec-p256")
}
