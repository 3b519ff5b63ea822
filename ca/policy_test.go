package ca_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

func TestPolicy(t *testing.T) {
	authRole := []ca.Extension{{OID: puppetOID(3, 13), Value: "deployer"}}
	tests := []struct {
		name       string
		policy     ca.Policy
		altNames   []string
		extensions []ca.Extension
		refusal    string
	}{
		{name: "its own name", altNames: []string{"web1"}},
		{name: "ordinary facts", extensions: []ca.Extension{{OID: puppetOID(1, 13)}, {OID: puppetOID(2, 3, 1)}}},
		{name: "another name", altNames: []string{"web1", "puppet"}, refusal: "`fleetpki sign --allow-alt-names web1`"},
		{name: "an address", altNames: []string{"192.0.2.1"}, refusal: "IP:192.0.2.1"},
		{name: "another name, allowed", policy: ca.Policy{AltNames: true}, altNames: []string{"puppet"}},
		{name: "a right", policy: ca.Policy{AltNames: true}, extensions: authRole, refusal: "pp_auth_role"},
		{name: "a right, allowed", policy: ca.Policy{AuthorizationExtensions: true}, extensions: authRole},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			err := tt.policy.Check(ca.Subject{Name: "web1", AltNames: ca.SortAltNames(tt.altNames), Extensions: tt.extensions})
			if tt.refusal == "" {
				assert.NoError(t, err)
				return
			}
			require.ErrorIs(t, err, ca.ErrNotAllowed)
			assert.ErrorContains(t, err, tt.refusal)
		})
	}
}
