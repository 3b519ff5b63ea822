package authority_test

import (
	"crypto"
	"encoding/asn1"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.step.sm/crypto/x509util"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestReplaceForTheSameKeyKeepsExtensionsAndAltNames(t *testing.T) {
	a := fleettest.StartAuthority(t)
	const role, zone = 13, 20
	replace := func(key crypto.Signer, facts map[int]string, asked []string, allowed ...string) fleettest.Reply {
		request := agentToken("db1", allowed...)
		request.Replace = true
		template := x509util.CertificateRequest{Subject: x509util.Subject{CommonName: "db1"}, DNSNames: asked, ChallengePassword: a.Token(request).Reveal(), Signer: key}
		for member, value := range facts {
			template.Extensions = append(template.Extensions, x509util.Extension{
				ID: x509util.ObjectIdentifier(asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 34380, 1, 1, member}), Value: []byte(value),
			})
		}
		csr, err := template.GetCertificateRequest()
		require.NoError(t, err)
		return a.Puppet().Submit("db1", ca.EncodeRequest(csr.Raw))
	}
	requireHolds := func(facts map[string]string, altNames ...string) {
		t.Helper()
		cert := a.Puppet().Certificate("db1")
		require.False(t, a.Puppet().Lists(cert))
		require.Equal(t, facts, state.ExtensionValues(ca.SubjectOf(cert)))
		require.ElementsMatch(t, append(altNames, "db1"), cert.DNSNames)
	}
	key := fleettest.NewKey(t)
	require.Equal(t, http.StatusOK, replace(key, map[int]string{role: "db"}, []string{"pgsql"}, "pgsql").Status)

	require.Equal(t, http.StatusOK, replace(key, nil, nil).Status)
	requireHolds(map[string]string{"pp_role": "db"}, "pgsql")

	both := map[string]string{"pp_role": "db", "pp_zone": "a"}
	require.Equal(t, http.StatusOK, replace(key, map[int]string{zone: "a"}, []string{"www"}, "www").Status)
	requireHolds(both, "pgsql", "www")

	assert.Contains(t, replace(key, map[int]string{role: "web"}, nil).Body, "another value of pp_role")
	requireHolds(both, "pgsql", "www")

	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("db1")}))
	assert.Contains(t, replace(key, nil, nil).Body, "does not allow the alt name", "a revocation took them away")
	require.Equal(t, http.StatusOK, replace(key, nil, nil, "pgsql", "www").Status)
	requireHolds(both, "pgsql", "www")

	require.Equal(t, http.StatusOK, replace(fleettest.NewKey(t), map[int]string{role: "web"}, nil).Status)
	requireHolds(map[string]string{"pp_role": "web"})
}
