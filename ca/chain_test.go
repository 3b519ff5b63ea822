package ca_test

import (
	"crypto/x509"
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
