package ca_test

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"math/big"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

func TestChainOfPuppetServer(t *testing.T) {
	chain, err := ca.ParseChain(fixture(t, "ca_crt.pem"))
	require.NoError(t, err)
	cas := chain.Certificates()
	require.Len(t, cas, 2)
	assert.Same(t, cas[1], chain.Root())
	assert.Same(t, cas[0], chain.Find(ca.IssuerID(cas[0])))
	assert.Equal(t, fixture(t, "ca_crt.pem"), ca.EncodeCertificates(cas...))

	leaves, err := ca.ParseCertificates(fixture(t, "attributes-signed.pem"))
	require.NoError(t, err)
	assert.Equal(t, append(leaves, cas...), chain.Path(leaves[0]))

	crls, err := ca.ParseCRLs(fixture(t, "ca_crl.pem"))
	require.NoError(t, err)
	require.Len(t, crls, 2)
	for i, crl := range crls {
		assert.Same(t, cas[i], chain.IssuerOfCRL(crl))
	}
}

func TestChainIsNotFooledByACAOfTheSameName(t *testing.T) {
	ours, stray := newHierarchy(t, ca.ECP256), newHierarchy(t, ca.ECP256)
	chain, err := ca.ParseChain(ca.EncodeCertificates(ours.root.Certificate(), ours.signer.Certificate()))
	require.NoError(t, err)
	assert.Len(t, chain.Path(ours.issue(t, "web1", ca.Node, year)), 3)

	leaf := stray.issue(t, "web1", ca.Node, year)
	assert.Equal(t, []*x509.Certificate{leaf}, chain.Path(leaf))
	assert.Nil(t, chain.IssuerOf(leaf))
	assert.Nil(t, chain.IssuerOfCRL(signCRL(t, stray.signer, nil, now)))
	assert.Nil(t, chain.Find(ca.IssuerID(stray.signer.Certificate())))
}

func TestRefusedBundles(t *testing.T) {
	h := newHierarchy(t, ca.ECP256)
	root, signer := h.root.Certificate(), h.signer.Certificate()
	whole := ca.EncodeCertificates(root, signer)
	tests := []struct {
		name   string
		bundle []byte
		cause  string
	}{
		{"empty file", nil, "no CERTIFICATE block"},
		{"the CRL file", fixture(t, "ca_crl.pem"), "no CERTIFICATE block"},
		{"copy cut short", whole[:len(whole)-40], "cut short"},
		{"root left out", ca.EncodeCertificates(signer), `lacks "Root"`},
		{"host certificate included", ca.EncodeCertificates(h.issue(t, "web1", ca.Node, year), signer, root), `"web1", which is not a CA`},
		{"two fleets", ca.EncodeCertificates(root, newHierarchy(t, ca.ECP256).root.Certificate()), "two roots"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			_, err := ca.ParseChain(tt.bundle)
			assert.ErrorContains(t, err, tt.cause)
		})
	}
}

func TestRefusedPaths(t *testing.T) {
	t.Parallel()
	keys := map[*x509.Certificate]crypto.Signer{}
	// sign makes a certificate under parent whether or not that may have any. A root has no parent.
	sign := func(parent *x509.Certificate, name string, changes ...func(*x509.Certificate)) *x509.Certificate {
		key, err := ca.ECP256.Generate()
		require.NoError(t, err)
		template := &x509.Certificate{SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: name}, NotBefore: now.Add(-year), NotAfter: now.Add(year)}
		for _, change := range changes {
			change(template)
		}
		if parent == nil {
			parent, keys[template] = template, key
		}
		der, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), keys[parent])
		require.NoError(t, err)
		cert, err := ca.ParseCertificate(der)
		require.NoError(t, err)
		keys[cert] = key
		return cert
	}
	asCA := func(c *x509.Certificate) { c.IsCA, c.BasicConstraintsValid = true, true }
	root := sign(nil, "root", asCA)
	issuer := sign(root, "issuer", asCA, func(c *x509.Certificate) { c.MaxPathLenZero, c.PermittedDNSDomains = true, []string{"example.org"} })
	leaf := sign(issuer, "web1")
	require.NoError(t, ca.VerifyPath([]*x509.Certificate{leaf, issuer, root}, x509.ExtKeyUsageServerAuth, now))

	under := func(path ...*x509.Certificate) []*x509.Certificate {
		return append([]*x509.Certificate{sign(path[0], "web2")}, path...)
	}
	changed := func(change func(*x509.Certificate)) []*x509.Certificate {
		return []*x509.Certificate{sign(issuer, "web2", change), issuer, root}
	}
	// Go writes no negative serial.
	negative := *leaf
	negative.SerialNumber = big.NewInt(-1)
	for name, path := range map[string][]*x509.Certificate{
		"a root alone":                     {root},
		"a sibling with the issuer's name": {leaf, sign(root, "issuer", asCA), root},
		"another root of that name":        {leaf, issuer, sign(nil, "root", asCA)},
		"a host as an issuer":              under(sign(root, "web1"), root),
		"a host that looks like a root":    under(sign(root, "root", func(c *x509.Certificate) { c.KeyUsage = x509.KeyUsageCertSign }), root),
		"a CA that may not certify":        under(sign(root, "other", asCA, func(c *x509.Certificate) { c.KeyUsage = x509.KeyUsageCRLSign }), root),
		"a CA beyond the path's length":    under(sign(issuer, "other", asCA), issuer, root),
		"an expired CA":                    under(sign(root, "other", asCA, func(c *x509.Certificate) { c.NotAfter = now.Add(-year / 2) }), root),
		"a name outside the constraints":   changed(func(c *x509.Certificate) { c.DNSNames = []string{"notexample.org"} }),
		"a client's certificate":           changed(func(c *x509.Certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth} }),
		"SHA-1":                            changed(func(c *x509.Certificate) { c.SignatureAlgorithm = x509.ECDSAWithSHA1 }),
		"a negative serial":                {&negative, issuer, root},
	} {
		assert.Error(t, ca.VerifyPath(path, x509.ExtKeyUsageServerAuth, now), name)
	}
}
