package client

import (
	"crypto/x509"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
)

func TestARetiredCACannotNameAnAuthority(t *testing.T) {
	now := time.Now()
	key, err := ca.ECP256.Generate()
	require.NoError(t, err)
	root, err := ca.NewRoot("fleetpki root abcdefgh", key, now, 9000*time.Hour)
	require.NoError(t, err)
	intermediate := func(name string, at time.Time) (*x509.Certificate, []*x509.Certificate) {
		key, err := ca.ECP256.Generate()
		require.NoError(t, err)
		issuer, err := root.NewIntermediate(name, key, at, 5000*time.Hour)
		require.NoError(t, err)
		leaf, err := issuer.Issue(ca.Subject{Name: "authority", PublicKey: root.Certificate().PublicKey, URI: peerid.Authority()}, ca.Server, now, time.Hour)
		require.NoError(t, err)
		return issuer.Certificate(), []*x509.Certificate{leaf, issuer.Certificate(), root.Certificate()}
	}
	old, fromOld := intermediate("old", now)
	next, fromNext := intermediate("next", now.Add(time.Hour))
	both := ca.EncodeCertificates(next, old, root.Certificate())
	c := &Client{dir: datadir.Dir(t.TempDir()), issuer: old}
	c.chain, err = ca.ParseChain(both)
	require.NoError(t, err)

	require.NoError(t, c.UseChain(ca.EncodeCertificates(old, root.Certificate()), ""), "a replica that lags")
	require.NoError(t, c.UseChain(both, ""))
	require.NoError(t, c.verifier()(fromOld))
	require.NoError(t, c.UseChain(ca.EncodeCertificates(next, root.Certificate()), ""))
	require.ErrorContains(t, c.verifier()(fromOld), `the retired CA "old"`)
	require.NoError(t, c.verifier()(fromNext))
}
