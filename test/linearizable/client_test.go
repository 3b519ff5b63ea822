package linearizable_test

import (
	"crypto/x509"
	"encoding/json"
	"fmt"
	"math/big"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// client calls one authority: agents' requests and reads over HTTPS, decisions over gRPC.
type client struct {
	t      *testing.T
	puppet fleettest.Puppet
	admin  pb.AdminServiceClient
}

func newClient(t *testing.T, a *fleettest.Authority) client {
	return client{t, a.Puppet(fleettest.Credentials(t, a.Dir, pb.Role_ROLE_ADMIN)), a.Admin}
}

func serialText(serial *big.Int) string {
	if serial == nil {
		return ""
	}
	return fmt.Sprintf("%X", serial.Bytes())
}

func (c client) do(v verb, name string) call {
	ctx, selection := c.t.Context(), fleettest.Names(name)
	var result call
	switch v {
	case submit:
		result = c.submit(name)
	case sign:
		result = c.decided(c.admin.Sign(ctx, &pb.SignRequest{Selection: selection}))
	case revoke:
		result = c.decided(c.admin.Revoke(ctx, &pb.RevokeRequest{Selection: selection}))
	case clean:
		result = c.decided(c.admin.Clean(ctx, &pb.CleanRequest{Selection: selection}))
	case readStatus:
		result = c.status(name)
	case readCertificate:
		result = c.certificate(name)
	default:
		for _, entry := range c.puppet.CRLs()[0].RevokedCertificateEntries {
			result.listed = append(result.listed, serialText(entry.SerialNumber))
		}
	}
	result.verb = v
	return result
}

func (c client) submit(name string) call {
	key := fleettest.NewKey(c.t)
	spki, err := x509.MarshalPKIXPublicKey(key.Public())
	require.NoError(c.t, err)
	reply := c.puppet.Submit(name, fleettest.CSR(c.t, name, key))
	if reply.Status == http.StatusOK {
		return call{answer: changed, key: ca.Fingerprint(spki)}
	}
	assert.Contains(c.t, reply.Body, "already has a")
	return call{answer: refused}
}

var answers = map[pb.Result]string{
	pb.Result_RESULT_CHANGED: changed, pb.Result_RESULT_UNCHANGED: unchanged,
	pb.Result_RESULT_NOT_FOUND: absent, pb.Result_RESULT_REFUSED: refused,
}

func (c client) decided(reply interface{ GetDecision() *pb.Decision }, err error) call {
	outcomes := reply.GetDecision().GetOutcomes()
	require.NoError(c.t, err)
	require.Len(c.t, outcomes, 1)
	require.Contains(c.t, answers, outcomes[0].GetResult())
	if strings.Contains(outcomes[0].GetMessage(), "changed while it was being signed") {
		return call{answer: overtaken}
	}
	return call{answer: answers[outcomes[0].GetResult()], serial: outcomes[0].GetSerial()}
}

func (c client) get(path string) (body []byte, found bool) {
	reply := c.puppet.Get(path)
	return []byte(reply.Body), reply.Status != http.StatusNotFound && assert.Equal(c.t, http.StatusOK, reply.Status, reply.Body)
}

func (c client) status(name string) call {
	var status struct {
		State  string   `json:"state"`
		Serial *big.Int `json:"serial_number"`
	}
	if body, found := c.get("certificate_status/" + name); found {
		require.NoError(c.t, json.Unmarshal(body, &status))
	}
	return call{answer: status.State, serial: serialText(status.Serial)}
}

func (c client) certificate(name string) call {
	body, found := c.get("certificate/" + name)
	if !found {
		return call{}
	}
	certs, err := ca.ParseCertificates(body)
	require.NoError(c.t, err)
	return call{key: ca.Fingerprint(certs[0].RawSubjectPublicKeyInfo), serial: serialText(certs[0].SerialNumber)}
}
