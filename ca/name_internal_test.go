package ca

import (
	"crypto/x509/pkix"
	"encoding/asn1"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAFactInAnyStringTypeIsItsText(t *testing.T) {
	for der, want := range map[string]string{
		"\x0c\x03w\xc3\xa9": "wé", "\x13\x03web": "web", "\x16\x03web": "web", "\x1a\x03web": "web", "\x12\x0242": "42",
		"\x14\x02w\xe9": "wé", "\x1e\x04\x00w\x00\xe9": "wé", "\x1c\x08\x00\x00\x00w\x00\x00\x00\xe9": "wé",
		"web": "web", "\x13\x09web": "\x13\x09web",
	} {
		assert.Equal(t, want, extensionText([]byte(der)))
	}
}

func TestNamesAreEqualAsOpenSSLHasIt(t *testing.T) {
	name := func(oid, tag int, value string) []byte {
		der, err := asn1.Marshal(pkix.RDNSequence{{{Type: asn1.ObjectIdentifier{2, 5, 4, oid}, Value: asn1.RawValue{Tag: tag, Bytes: []byte(value)}}}})
		require.NoError(t, err)
		return der
	}
	plain := name(3, asn1.TagPrintableString, "A Ca")
	assert.True(t, SameName(plain, name(3, asn1.TagUTF8String, " a \t CA ")))
	assert.True(t, SameName(plain, name(3, asn1.TagBMPString, "\x00a\x00 \x00c\x00a")))
	assert.False(t, SameName(plain, name(3, asn1.TagUTF8String, "ACa")))
	assert.False(t, SameName(plain, name(10, asn1.TagPrintableString, "A Ca")))
	assert.False(t, SameName(name(3, asn1.TagUTF8String, "É"), name(3, asn1.TagUTF8String, "é")))
	assert.False(t, SameName([]byte("x"), []byte("y")))
}

func TestACAWithItsRootsKeyAndAnotherNameIsNoRoot(t *testing.T) {
	key, err := ECP256.Generate()
	require.NoError(t, err)
	root, err := NewRoot("root", key, time.Now(), time.Hour)
	require.NoError(t, err)
	below, err := root.SignIntermediate("below", key.Public(), time.Now(), time.Hour)
	require.NoError(t, err)
	chain, err := ParseChain(EncodeCertificates(below, root.Certificate()))
	require.NoError(t, err)
	assert.Equal(t, "root", chain.Root().Subject.CommonName)
}
