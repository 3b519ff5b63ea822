package mirror

import (
	"crypto/x509"
	"math/big"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestTheNewerOfTwoCRLsIsKept(t *testing.T) {
	now := time.Now()
	newCA := func(name string) *x509.Certificate {
		issuer, err := ca.NewRoot(name, fleettest.NewKey(t), now, time.Hour)
		require.NoError(t, err)
		return issuer.Certificate()
	}
	outside, own := newCA("outside"), newCA("own")
	trust := &state.Trust{Issuers: []*x509.Certificate{own}}
	list := func(number *big.Int, age time.Duration) *x509.RevocationList {
		return &x509.RevocationList{Raw: []byte(age.String()), Number: number, ThisUpdate: now.Add(-age)}
	}
	for _, tt := range []struct {
		name         string
		issuer       *x509.Certificate
		older, newer *x509.RevocationList
	}{
		{"numbers outweigh dates", outside, list(big.NewInt(1), 0), list(big.NewInt(2), time.Hour)},
		{"a root's own tools write no numbers", outside, list(nil, time.Hour), list(nil, 0)},
		{"they follow a numbered list", outside, list(big.NewInt(9), time.Hour), list(nil, 0)},
		{"a numbered list follows theirs", outside, list(nil, time.Hour), list(big.NewInt(9), 0)},
		{"the authority's first list is dated before the imported one", own, list(nil, time.Hour), list(big.NewInt(9), ca.Backdate)},
	} {
		t.Run(tt.name, func(t *testing.T) {
			m := &Mirror{newest: map[string]*x509.RevocationList{}}
			assert.False(t, m.remember(trust, tt.issuer, tt.older))
			assert.False(t, m.remember(trust, tt.issuer, tt.newer))
			assert.True(t, m.remember(trust, tt.issuer, tt.older))
			assert.Equal(t, tt.newer.Raw, m.newest[ca.IssuerID(tt.issuer)].Raw)
		})
	}
}
