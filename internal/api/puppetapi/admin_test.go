package puppetapi_test

import (
	"crypto/x509"
	"encoding/json"
	"fmt"
	"math/big"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const signBody, revokeBody = `{"desired_state":"signed"}`, `{"desired_state":"revoked"}`

func asAdmin(t *testing.T, a *fleettest.Authority) fleettest.Puppet {
	return a.Puppet(fleettest.Credentials(t, a.Dir, pb.Role_ROLE_ADMIN))
}

func request(t *testing.T, a *fleettest.Authority, name string, altNames ...string) {
	t.Helper()
	csr := fleettest.CSR(t, name, fleettest.NewKey(t), func(r *x509.CertificateRequest) { r.DNSNames = altNames })
	require.Equal(t, http.StatusOK, a.Puppet().Submit(name, csr).Status)
}

func TestStateChanges(t *testing.T) {
	a := fleettest.StartAuthority(t)
	admin := asAdmin(t, a)
	reach := map[string]func(name string){
		"unknown":   func(string) {},
		"requested": func(name string) { request(t, a, name) },
		"risky":     func(name string) { request(t, a, name, "puppet") },
		"signed":    func(name string) { a.Enrol(name) },
		"revoked": func(name string) {
			a.Enrol(name)
			admin.Do(http.MethodPut, "certificate_status/"+name, []byte(revokeBody))
		},
	}
	// Sign, revoke, delete.
	for from, want := range map[string][3]int{
		"unknown": {404, 404, 404}, "requested": {204, 409, 204}, "risky": {409, 409, 204}, "signed": {409, 204, 204}, "revoked": {409, 204, 204},
	} {
		for i, call := range [][2]string{{http.MethodPut, signBody}, {http.MethodPut, revokeBody}, {http.MethodDelete, ""}} {
			name := fmt.Sprint(from, i)
			reach[from](name)
			reply := admin.Do(call[0], "certificate_status/"+name, []byte(call[1]))
			assert.Equal(t, want[i], reply.Status, "%s, %v: %s", from, call, reply.Body)
		}
	}
}

func TestDeleteRevokes(t *testing.T) {
	a := fleettest.StartAuthority(t)
	cert := a.Enrol("web1").Leaf
	asAdmin(t, a).Do(http.MethodDelete, "certificate_status/web1", nil)
	assert.True(t, a.Puppet().Lists(cert))
}

func TestAdminCalls(t *testing.T) {
	a := fleettest.StartAuthority(t)
	admin := asAdmin(t, a)
	a.Enrol("signed1")
	a.Enrol("signed2")
	for _, name := range []string{"new1", "new2", "new3"} {
		request(t, a, name)
	}
	request(t, a, "risky1", "puppet")

	for _, tt := range []struct {
		method, path, body, contentType string
		status                          int
		text                            string
	}{
		{"PUT", "certificate_status/new1", signBody, "text/plain", 415, "application/json"},
		{"PUT", "certificate_status/unknown", `{"desired_state":"signed","cert_ttl":"2"}`, "", 400, "cert_ttl"},
		{"PUT", "certificate_status/new1", `{"desired_state":"signed","cert_ttl":-5}`, "", 400, "positive"},
		{"PUT", "certificate_status/new1", `{"desired_state":"signed","cert_ttl":9000000000000000000}`, "text/pson; charset=utf-8", 204, ""},
		{"GET", "certificate_statuses", "", "", 404, "any key"},
		{"GET", "certificate_statuses/", "", "", 400, "any key"},
		{"GET", "certificate_statuses/x?state=revoked", "", "", 200, "[]"},
		{"GET", "/production/certificate_statuses/x?state=nonsense", "", "", 200, `"name":"signed2"`},
		{"GET", "/production/certificate/ca?fail_on_404=true", "", "", 200, "BEGIN CERTIFICATE"},
		{"PUT", "/production/clean", `{"certnames":["signed1"]}`, "", 404, "certificate authority"},
		{"PUT", "clean", `{"certnames":["signed2"],"async":true}`, "", 400, "async"},
		{"PUT", "clean", `{"certnames":["signed2","signed2","new2","gone"]}`, "", 200, `Cleaned 1. These have no certificate: ["new2" "gone"]`},
		{"POST", "sign", `{"certnames":[null]}`, "", 422, "schema-violation"},
		{"POST", "sign", `{}`, "", 200, `{"signed":[],"no-csr":[],"signing-errors":[]}`},
		{"POST", "sign", `{"certnames":["risky1","new2","new2","signed1","gone"]}`, "", 200, `{"signed":["new2"],"no-csr":["signed1","gone"],"signing-errors":["risky1"]}`},
		{"POST", "sign/other", "", "", 403, "Forbidden"},
		{"POST", "sign/all", "", "", 200, `{"signed":["new3"],"no-csr":[],"signing-errors":["risky1"]}`},
	} {
		reply := admin.Do(tt.method, tt.path, []byte(tt.body), "Content-Type", tt.contentType)
		assert.Equal(t, tt.status, reply.Status, "%s %s %s: %s", tt.method, tt.path, tt.body, reply.Body)
		assert.Contains(t, reply.Body, tt.text, "%s %s %s", tt.method, tt.path, tt.body)
	}
	assert.Equal(t, admin.Certificate("ca").NotAfter, admin.Certificate("new1").NotAfter, "a lifetime is cut at the CA's end")
}

func TestStatusObject(t *testing.T) {
	a := fleettest.StartAuthority(t)
	cert := a.Enrol("web1", func(r *x509.CertificateRequest) { r.IPAddresses = []net.IP{net.ParseIP("2001:db8::1")} }).Leaf
	var status struct {
		Serial   *big.Int `json:"serial_number"`
		NotAfter string   `json:"not_after"`
		DNS      []string `json:"dns_alt_names"`
		All      []string `json:"subject_alt_names"`
	}
	require.NoError(t, json.Unmarshal([]byte(asAdmin(t, a).Get("certificate_status/web1").Body), &status))
	assert.Zero(t, cert.SerialNumber.Cmp(status.Serial))
	assert.Equal(t, cert.NotAfter.Format("2006-01-02T15:04:05")+"UTC", status.NotAfter)
	assert.Equal(t, []string{"DNS:web1"}, status.DNS)
	assert.Equal(t, []string{"DNS:web1", "IP:2001:db8:0:0:0:0:0:1"}, status.All)
}

func TestWhoIsAnAdmin(t *testing.T) {
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.PuppetAdmins = []string{"foreman", "c1"} })
	a.Enrol("db1")
	_, frontendDir := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "c1"})
	_, limitedDir := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "webteam", Patterns: []string{"web*"}})
	limited := a.Puppet(fleettest.Credentials(t, limitedDir, pb.Role_ROLE_ADMIN))

	for name, client := range map[string]fleettest.Puppet{
		"anyone":                     a.Puppet(),
		"an agent":                   a.Puppet(a.Enrol("web1")),
		"a frontend":                 a.Puppet(fleettest.Credentials(t, frontendDir, pb.Role_ROLE_FRONTEND)),
		"a frontend's listed host":   a.Puppet(a.Enrol("c1")),
		"an admin limited to others": limited,
	} {
		assert.Equal(t, http.StatusForbidden, client.Get("certificate_status/db1", "X-Client-DN", "CN=foreman", "X-Client-Verify", "SUCCESS").Status, name)
		assert.Equal(t, http.StatusForbidden, client.Do(http.MethodDelete, "/production/certificate_status/db1", nil).Status, name)
	}
	assert.NotContains(t, limited.Get("certificate_statuses/x").Body, "db1")
	assert.Equal(t, http.StatusOK, limited.Get("certificate_status/web1").Status)
	assert.Equal(t, http.StatusNoContent, a.Puppet(a.Enrol("foreman")).Do(http.MethodDelete, "certificate_status/db1", nil).Status)
}

func TestRenewalCanBeTurnedOff(t *testing.T) {
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.NoRenewal = true })
	assert.Equal(t, http.StatusNotFound, a.Puppet(a.Enrol("web1")).Do(http.MethodPost, "certificate_renewal", nil).Status)
}

func TestCRLUpload(t *testing.T) {
	a := fleettest.StartAuthority(t)
	admin := asAdmin(t, a)
	chain, err := ca.ParseChain([]byte(admin.Get("certificate/ca").Body))
	require.NoError(t, err)
	rootKey, err := keyfile.Read(datadir.Dir(a.Dir).RootKey())
	require.NoError(t, err)
	root, err := ca.NewIssuer(chain.Root(), rootKey)
	require.NoError(t, err)
	served := admin.CRLs()
	sign := func(at time.Time, previous *x509.RevocationList, revoked ...ca.Revoked) []byte {
		der, err := root.SignCRL(revoked, previous, at)
		require.NoError(t, err)
		return der
	}

	for _, tt := range []struct {
		name   string
		der    []byte
		status int
	}{
		{"our own", served[0].Raw, 200},
		{"an older one", sign(time.Now().Add(-time.Hour), nil), 200},
		{"the same number", served[1].Raw, 400},
		{"from the future", sign(time.Now().Add(72*time.Hour), nil), 400},
		{"revoking our intermediate", sign(time.Now(), served[1], ca.Revoked{Serial: chain.Certificates()[0].SerialNumber, Time: time.Now()}), 400},
		{"of another CA", fleettest.StartAuthority(t).Puppet().CRLs()[1].Raw, 400},
	} {
		reply := admin.Do(http.MethodPut, "certificate_revocation_list", ca.EncodeCRL(tt.der))
		assert.Equal(t, tt.status, reply.Status, "%s: %s", tt.name, reply.Body)
		assert.Equal(t, served, admin.CRLs(), tt.name)
	}

	newer := sign(time.Now(), served[1])
	require.Equal(t, http.StatusOK, admin.Do(http.MethodPut, "certificate_revocation_list", append(ca.EncodeCRL(newer), ca.EncodeCRL(served[1].Raw)...)).Status)
	assert.Equal(t, newer, admin.CRLs()[1].Raw)
}

func TestBodiesSavedOnWindows(t *testing.T) {
	a := fleettest.StartAuthority(t)
	request(t, a, "web1")
	for _, tt := range []struct {
		method, path, body string
		want               int
	}{
		{http.MethodPost, "sign", `{"certnames":["web1"]}`, http.StatusOK},
		{http.MethodPut, "certificate_status/web1", revokeBody, http.StatusNoContent},
		{http.MethodPut, "clean", `{"certnames":["web1"]}`, http.StatusOK},
	} {
		reply := asAdmin(t, a).Do(tt.method, tt.path, []byte("\ufeff"+tt.body+"\r\n"))
		assert.Equal(t, tt.want, reply.Status, reply.Body)
	}
	assert.Equal(t, http.StatusNotFound, a.Puppet().Get("certificate/web1").Status)
}
