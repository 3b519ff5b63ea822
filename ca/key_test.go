package ca_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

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
