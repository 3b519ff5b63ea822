package bootstrap

import (
	"crypto/x509"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

func TestNoServerTakesBackTheRevocationOfACA(t *testing.T) {
	now := time.Now()
	rootKey, err := ca.ECP256.Generate()
	require.NoError(t, err)
	root, err := ca.NewRoot("root", rootKey, now, time.Hour)
	require.NoError(t, err)
	key, err := ca.ECP256.Generate()
	require.NoError(t, err)
	retired, err := root.NewIntermediate("retired", key, now, time.Hour)
	require.NoError(t, err)
	sign := func(by *ca.Issuer, previous *x509.RevocationList, revoked ...ca.Revoked) *x509.RevocationList {
		der, err := by.SignCRL(revoked, previous, now)
		require.NoError(t, err)
		crl, err := x509.ParseRevocationList(der)
		require.NoError(t, err)
		return crl
	}
	before := sign(root, nil)
	revoking := sign(root, before, ca.Revoked{Serial: retired.Certificate().SerialNumber, Time: now})
	chain, err := ca.ParseChain(ca.EncodeCertificates(retired.Certificate(), root.Certificate()))
	require.NoError(t, err)
	trustWith := func(served, held *x509.RevocationList) error {
		_, err := newTrust(chain, chain.Certificates(), slices.Concat(ca.EncodeCRL(sign(retired, nil).Raw), ca.EncodeCRL(served.Raw)), []*x509.RevocationList{held})
		return err
	}

	require.NoError(t, trustWith(before, before))
	require.ErrorContains(t, trustWith(before, revoking), `its CA "retired" is revoked`)
	require.NoError(t, trustWith(sign(root, revoking), revoking), "only the root can take it back")
}
