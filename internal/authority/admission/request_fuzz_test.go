package admission

import (
	"crypto/sha256"
	"encoding/asn1"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.step.sm/crypto/x509util"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

// FuzzRequest signs what it is given, to get past the signature. An @ stands for a token.
func FuzzRequest(f *testing.F) {
	key, err := ca.ECP256.Generate()
	require.NoError(f, err)
	secret, err := token.New([sha256.Size]byte{})
	require.NoError(f, err)
	whole := secret.Reveal()
	seed := whole[len(whole)-48 : len(whole)-8]

	f.Add("web1", "@", "web", "www", uint8(13))
	f.Add("web1", " @\r\n", "\x0c\x03web", "www", uint8(1))
	f.Add("web1", "token: @ and @", "@", "www", uint8(4))
	f.Add("web1", "plain", "@", "www", uint8(4))
	f.Add("web1", "fleetpki-proof1.AAAA", "", "@", uint8(0))
	f.Add("@", "", "true", "www", uint8(39))
	f.Fuzz(func(t *testing.T, name, password, fact, altName string, member uint8) {
		fill := strings.NewReplacer("@", whole).Replace
		template := x509util.CertificateRequest{
			Subject: x509util.Subject{CommonName: fill(name)}, DNSNames: []string{fill(altName)}, ChallengePassword: fill(password), Signer: key,
			Extensions: []x509util.Extension{{
				ID:    x509util.ObjectIdentifier(asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 34380, 1, int(member/64) + 1, int(member % 64)}),
				Value: []byte(fill(fact)),
			}},
		}
		csr, err := template.GetCertificateRequest()
		if err != nil {
			return
		}
		s, err := ReadRequest("web1", ca.EncodeRequest(csr.Raw))
		if err != nil {
			require.NotContains(t, err.Error(), seed)
			return
		}
		require.NotContains(t, string(s.DER), seed)
		require.NotContains(t, s.ChallengePassword, seed)
		require.Equal(t, "web1", s.Name)
		require.False(t, s.HasCLIAuth())
		require.True(t, ca.SameKey(key.Public(), s.PublicKey))
		require.Equal(t, ca.Fingerprint(csr.Raw), ca.FormatDigest(s.digest))
		if strings.TrimSpace(password) == "@" {
			require.True(t, s.token.proved)
		}
	})
}
