package ca_test

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

func TestRequestsOfRealClients(t *testing.T) {
	tests := []struct {
		file, name string
		key        ca.KeyType
		altNames   []string
		facts      map[string]string
		password   string
		autoRenew  bool
	}{
		{file: "plain.pem", name: "web01.example.test", key: ca.RSA4096},
		{file: "ec.pem", name: "ec01.example.test", key: ca.ECP256, autoRenew: true},
		{file: "ca-generate.pem", name: "generated01.example.test", key: ca.RSA2048, altNames: []string{"DNS:generated01.example.test"}},
		{file: "alt-names.pem", name: "lb01.example.test", key: ca.RSA2048, altNames: []string{
			"DNS:lb.example.test", "DNS:lb01.example.test", "DNS:www.example.test", "IP:192.0.2.10",
		}},
		{file: "attributes.pem", name: "ext01.example.test", key: ca.RSA2048, password: "throw_away@token-42", facts: map[string]string{
			"pp_uuid": "6f1c2b9e-3d4a-4c55-9b70-0a1b2c3d4e5f", "pp_role": "webserver", "pp_environment": "production",
			"pp_datacenter": "zürich-1", "1.3.6.1.4.1.34380.1.2.1": "private-value",
		}},
	}
	for _, tt := range tests {
		t.Run(tt.file, func(t *testing.T) {
			request, err := ca.ParseRequest(tt.name, fixture(t, tt.file))
			require.NoError(t, err)
			assert.Equal(t, tt.key, ca.KeyTypeOf(request.PublicKey))
			assert.ElementsMatch(t, tt.altNames, request.AltNames.Labelled())
			assert.Equal(t, fmt.Sprint(tt.facts), fmt.Sprint(facts(request.Subject)))
			assert.Equal(t, tt.password, request.ChallengePassword)
			assert.Equal(t, tt.autoRenew, request.AutoRenew)
			assert.Equal(t, fixture(t, tt.file), ca.EncodeRequest(request.DER))
			assert.NoError(t, ca.Policy{AltNames: true}.Check(request.Subject))
		})
	}
}

func TestRequestSurvivesItsJourney(t *testing.T) {
	text := string(fixture(t, "ec.pem"))
	for name, changed := range map[string]string{
		"saved on Windows":      "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n"),
		"final newline dropped": strings.TrimSpace(text),
		"openssl req -text":     "Certificate Request:\n    Data:\n" + text,
		"labelled by keytool":   strings.ReplaceAll(text, "CERTIFICATE REQUEST", "NEW CERTIFICATE REQUEST"),
	} {
		t.Run(name, func(t *testing.T) {
			request, err := ca.ParseRequest("ec01.example.test", []byte(changed))
			require.NoError(t, err)
			assert.Equal(t, text, string(ca.EncodeRequest(request.DER)))
		})
	}
}

func TestRefusedRequests(t *testing.T) {
	key := newKey(t, ca.ECP256)
	from := func(template x509.CertificateRequest) []byte { return ca.EncodeRequest(requestDER(t, key, template)) }
	signedBy := func(key crypto.Signer, err error) []byte {
		require.NoError(t, err)
		return ca.EncodeRequest(requestDER(t, key, x509.CertificateRequest{}))
	}
	sound := from(x509.CertificateRequest{})
	tampered := bytes.Replace(requestDER(t, key, x509.CertificateRequest{Subject: pkix.Name{CommonName: "web2"}}), []byte("web2"), []byte("web1"), 1)
	// Go will not sign with MD5, so the algorithm is relabelled.
	pkcs1 := "\x2a\x86\x48\x86\xf7\x0d\x01\x01"
	md5 := bytes.Replace(requestDER(t, threeKeys(t, ca.RSA2048)[2], x509.CertificateRequest{}), []byte(pkcs1+"\x0b"), []byte(pkcs1+"\x04"), 1)
	commonName := asn1.ObjectIdentifier{2, 5, 4, 3}
	role := textExtension(puppetOID(1, 13), "web")

	tests := []struct {
		name  string
		text  []byte
		cause string
	}{
		{"empty body", nil, "PEM"},
		{"DER", requestDER(t, key, x509.CertificateRequest{}), "PEM"},
		{"upload cut short", sound[:len(sound)/2], "PEM"},
		{"a certificate", fixture(t, "attributes-signed.pem"), "CERTIFICATE REQUEST"},
		{"two requests", slices.Concat(sound, sound), "more than one"},
		{"junk inside the block", ca.EncodeRequest([]byte("junk")), "not PKCS#10"},
		{"huge", slices.Concat(sound, make([]byte, ca.MaxRequestSize)), "64 KiB"},
		{"another host's", fixture(t, "plain.pem"), "web01.example.test"},
		{"name in upper case", from(x509.CertificateRequest{Subject: pkix.Name{CommonName: "WEB1"}}), "WEB1"},
		{"two common names", from(x509.CertificateRequest{Subject: pkix.Name{ExtraNames: []pkix.AttributeTypeAndValue{
			{Type: commonName, Value: "puppet"}, {Type: commonName, Value: "web1"},
		}}}), "only CN"},
		{"edited after signing", ca.EncodeRequest(tampered), "signature"},
		{"MD5", ca.EncodeRequest(md5), "MD5"},
		{"short RSA key", signedBy(rsa.GenerateKey(rand.Reader, 1024)), "1024 bits"},
		{"small curve", signedBy(ecdsa.GenerateKey(elliptic.P224(), rand.Reader)), "P-224"},
		{"Ed25519", signedBy(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)), nil), "neither RSA nor ECDSA"},
		{"wildcard", from(x509.CertificateRequest{DNSNames: []string{"*.example.test"}}), "'*'"},
		{"alt name with a final dot", from(x509.CertificateRequest{DNSNames: []string{"puppet."}}), "empty label"},
		{"e-mail address", from(x509.CertificateRequest{EmailAddresses: []string{"a@example.test"}}), "neither a DNS name"},
		{"the authority's URI", from(x509.CertificateRequest{URIs: []*url.URL{{Scheme: "fleetpki", Host: "authority"}}}), "neither a DNS name"},
		{"too many alt names", from(x509.CertificateRequest{DNSNames: slices.Repeat([]string{"a"}, ca.MaxAltNames+1)}), "101 alt names"},
		{"wants to be a CA", from(withExtensions(pkix.Extension{Id: asn1.ObjectIdentifier{2, 5, 29, 19}, Value: []byte{0x30, 3, 1, 1, 0xff}})), "2.5.29.19"},
		{"wants to be an admin", from(withExtensions(textExtension(puppetOID(3, 39), "true"))), "pp_cli_auth"},
		{"arc that only reads like Puppet's", from(withExtensions(textExtension(puppetOID(11, 1), "x"))), "not Puppet's"},
		{"repeated extension", from(withExtensions(role, role)), "duplicate"},
		{"fact in Latin-1", from(withExtensions(textExtension(puppetOID(1, 19), "z\xfcrich"))), "UTF-8"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			_, err := ca.ParseRequest("web1", tt.text)
			require.ErrorIs(t, err, ca.ErrInvalidRequest)
			assert.ErrorContains(t, err, tt.cause)
		})
	}
}

func TestDamageToAnyByteIsNoticed(t *testing.T) {
	sound, err := ca.ParseRequest("ext01.example.test", fixture(t, "attributes.pem"))
	require.NoError(t, err)
	for i := range sound.DER {
		damaged := slices.Clone(sound.DER)
		damaged[i] ^= 0x41
		// The signature does not cover its own algorithm's parameters.
		if request, err := ca.ParseRequest(sound.Name, ca.EncodeRequest(damaged)); err == nil {
			require.Equal(t, sound.Subject, request.Subject, "byte %d", i)
		} else {
			require.ErrorIs(t, err, ca.ErrInvalidRequest, "byte %d", i)
		}
	}
}

func TestParseKeyRequest(t *testing.T) {
	key := newKey(t, ca.ECP256)
	der := requestDER(t, key, x509.CertificateRequest{})
	csr, err := ca.ParseKeyRequest(der)
	require.NoError(t, err)
	assert.True(t, ca.SameKey(key.Public(), csr.PublicKey))

	der[len(der)-1] ^= 1
	csr, err = ca.ParseKeyRequest(der)
	require.ErrorIs(t, err, ca.ErrInvalidRequest)
	assert.Nil(t, csr)
}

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

func FuzzRequest(f *testing.F) {
	for _, name := range []string{"plain", "ec", "alt-names", "attributes", "ca-generate"} {
		text, err := os.ReadFile(filepath.Join("testdata", name+".pem"))
		require.NoError(f, err)
		block, _ := pem.Decode(text)
		f.Add(block.Bytes)
	}
	f.Fuzz(func(t *testing.T, der []byte) {
		decoded, err := ca.DecodeRequest(der)
		if err != nil {
			require.ErrorIs(t, err, ca.ErrInvalidRequest)
			return
		}
		require.Contains(t, string(der), decoded.ChallengePassword)
		for _, extension := range decoded.Extensions {
			require.NotEmpty(t, extension.Name())
			require.Contains(t, string(der), extension.Value)
		}
		_, err = ca.ParseRequest("other."+decoded.Name, ca.EncodeRequest(der))
		require.Error(t, err, "a request passed under another name")

		request, err := ca.ParseRequest(decoded.Name, ca.EncodeRequest(der))
		if err != nil {
			return
		}
		csr, err := x509.ParseCertificateRequest(request.DER)
		require.NoError(t, err)
		require.NoError(t, csr.CheckSignature())
		require.NoError(t, ca.CheckName(request.Name))
		require.False(t, request.HasCLIAuth())
		require.Empty(t, csr.URIs)
		for _, extension := range request.Extensions {
			require.True(t, utf8.ValidString(extension.Value))
		}
	})
}
