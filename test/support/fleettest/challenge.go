package fleettest

import (
	"crypto"
	"testing"

	"github.com/stretchr/testify/require"
	"go.step.sm/crypto/x509util"

	"github.com/fleetpki/fleetpki/ca"
)

// CSRWithPassword returns an agent's request in PEM that has a challengePassword.
func CSRWithPassword(t testing.TB, name string, key crypto.Signer, password string, altNames ...string) []byte {
	t.Helper()
	request := x509util.CertificateRequest{Subject: x509util.Subject{CommonName: name}, DNSNames: altNames, ChallengePassword: password, Signer: key}
	csr, err := request.GetCertificateRequest()
	require.NoError(t, err)
	return ca.EncodeRequest(csr.Raw)
}
