package ca_test

import (
	"encoding/pem"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

func TestRedactRequest(t *testing.T) {
	for file, hasPassword := range map[string]bool{"attributes.pem": true, "plain.pem": false, "ec.pem": false} {
		t.Run(file, func(t *testing.T) {
			text, err := os.ReadFile("testdata/" + file)
			require.NoError(t, err)
			block, _ := pem.Decode(text)
			sent, err := ca.DecodeRequest(block.Bytes)
			require.NoError(t, err)

			der, changed := ca.RedactRequest(sent.DER)
			require.Equal(t, hasPassword, changed)
			if !hasPassword {
				assert.Equal(t, sent.DER, der)
				return
			}
			assert.NotContains(t, string(der), sent.ChallengePassword)
			assert.NotContains(t, string(der), string(sent.DER[len(sent.DER)-16:]), "the signature confirms a guess")
			stored, err := ca.DecodeRequest(der)
			require.NoError(t, err)
			assert.Equal(t, sent.Subject, stored.Subject)
			found, signed, err := ca.ParseWaitingRequest(sent.Name, ca.EncodeRequest(der), nil, text)
			require.NoError(t, err)
			assert.True(t, signed)
			assert.Equal(t, sent.DER, found.DER)
			_, signed, err = ca.ParseWaitingRequest(sent.Name, ca.EncodeRequest(der))
			require.NoError(t, err)
			assert.False(t, signed, "without the host's copy")
			_, changed = ca.RedactRequest(der)
			assert.False(t, changed)
		})
	}
}
