package ca_test

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

const (
	day  = 24 * time.Hour
	year = 365 * day
)

// now lies inside the validity of everything in testdata.
var now = time.Date(2027, time.March, 1, 12, 0, 0, 0, time.UTC)

// RSA keys are slow to make, so tests share them.
var rsaKeys = sync.OnceValues(func() (keys [3]crypto.Signer, err error) {
	for i := 0; i < len(keys) && err == nil; i++ {
		keys[i], err = ca.RSA2048.Generate()
	}
	return keys, err
})

// threeKeys returns keys for a root, an intermediate and a leaf.
func threeKeys(t *testing.T, keyType ca.KeyType) [3]crypto.Signer {
	t.Helper()
	if keyType != ca.RSA2048 {
		return [3]crypto.Signer{newKey(t, keyType), newKey(t, keyType), newKey(t, keyType)}
	}
	keys, err := rsaKeys()
	require.NoError(t, err)
	return keys
}

func newKey(t *testing.T, keyType ca.KeyType) crypto.Signer {
	t.Helper()
	key, err := keyType.Generate()
	require.NoError(t, err)
	return key
}

type hierarchy struct {
	root, signer *ca.Issuer
	leafKey      crypto.Signer
}

func newHierarchy(t *testing.T, keyType ca.KeyType) hierarchy {
	t.Helper()
	keys := threeKeys(t, keyType)
	root, err := ca.NewRoot("Root", keys[0], now, 15*year)
	require.NoError(t, err)
	signer, err := root.NewIntermediate("Signer", keys[1], now, 10*year)
	require.NoError(t, err)
	return hierarchy{root, signer, keys[2]}
}

func (h hierarchy) issue(t *testing.T, name string, usage ca.Usage, ttl time.Duration) *x509.Certificate {
	t.Helper()
	cert, err := h.signer.Issue(ca.Subject{Name: name, PublicKey: h.leafKey.Public()}, usage, now, ttl)
	require.NoError(t, err)
	return cert
}

func signCRL(t *testing.T, issuer *ca.Issuer, previous *x509.RevocationList, at time.Time, revoked ...ca.Revoked) *x509.RevocationList {
	t.Helper()
	der, err := issuer.SignCRL(revoked, previous, at)
	require.NoError(t, err)
	crl, err := x509.ParseRevocationList(der)
	require.NoError(t, err)
	require.NoError(t, crl.CheckSignatureFrom(issuer.Certificate()))
	return crl
}

func fixture(t *testing.T, name string) []byte {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("testdata", name))
	require.NoError(t, err)
	return text
}

// requestDER signs template, for "web1" unless it has a subject.
func requestDER(t *testing.T, key crypto.Signer, template x509.CertificateRequest) []byte {
	t.Helper()
	if template.Subject.String() == "" {
		template.Subject.CommonName = "web1"
	}
	der, err := x509.CreateCertificateRequest(rand.Reader, &template, key)
	require.NoError(t, err)
	return der
}

func withExtensions(extensions ...pkix.Extension) x509.CertificateRequest {
	return x509.CertificateRequest{ExtraExtensions: extensions}
}

func puppetOID(members ...int) asn1.ObjectIdentifier {
	return append(asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 34380, 1}, members...)
}

func textExtension(oid asn1.ObjectIdentifier, text string) pkix.Extension {
	return pkix.Extension{Id: oid, Value: append([]byte{asn1.TagUTF8String, byte(len(text))}, text...)}
}

func facts(s ca.Subject) map[string]string {
	found := map[string]string{}
	for _, extension := range s.Extensions {
		found[extension.Name()] = extension.Value
	}
	return found
}
