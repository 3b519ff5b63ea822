package proxy_test

import (
	"crypto/tls"
	"net/http"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestAHostEnrolsThroughOneFrontendAndIsRevokedOnBoth(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	one, two := startFrontend(t, a, "fe1"), startFrontend(t, a, "fe2")
	key, saltKey := fleettest.NewKey(t), fleettest.SaltKey(t, 1)

	require.Equal(t, http.StatusNotFound, one.Get("certificate/web1").Status)
	require.Equal(t, http.StatusOK, one.Submit("web1", fleettest.CSR(t, "web1", key)).Status)
	request := show(t, a, "web1").GetEntries()[0]
	assert.Equal(t, []string{"fe1"}, request.GetSeenBy())
	assert.Equal(t, "127.0.0.1", request.GetSource())
	signed, err := a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("web1")})
	changed(t, signed, err)

	cert := one.Certificate("web1")
	chain, err := ca.ParseChain([]byte(two.Get("certificate/ca").Body))
	require.NoError(t, err)
	assert.NotNil(t, chain.IssuerOf(cert))
	assert.Len(t, two.CRLs(), len(chain.Certificates()))
	one.knock("web1", saltKey)
	accept(t, a, &pb.Selection{Targets: []*pb.Target{{Name: "web1", Kind: pb.Kind_KIND_SALT}}})
	agent := a.Puppet(tls.Certificate{Certificate: [][]byte{cert.Raw}, PrivateKey: key})
	for _, f := range []*frontend{one, two} {
		f.awaitKey("minions/web1", saltKey)
		assert.Equal(t, http.StatusOK, agent.At(f.address).Get("certificate/ca").Status)
	}

	revoke(t, a, fleettest.Names("web1"))
	for _, f := range []*frontend{one, two} {
		eventually(t, "the CRL lists the certificate", func() bool { return f.Lists(cert) })
		f.awaitGone("minions/web1")
		f.awaitKey("minions_rejected/web1", saltKey)
		assert.Equal(t, http.StatusForbidden, agent.At(f.address).Get("certificate/ca").Status, "on a connection that was already open")
		assert.Empty(t, f.setAside("web1"), "the file was the frontend's own")
	}
}

func TestSimultaneousRequestsLeaveOne(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	frontends := []*frontend{startFrontend(t, a, "fe1"), startFrontend(t, a, "fe2")}
	statuses := make(chan int, 20)
	var agents sync.WaitGroup
	for i := range cap(statuses) {
		csr := fleettest.CSR(t, "web1", fleettest.NewKey(t))
		agents.Go(func() { statuses <- frontends[i%2].Submit("web1", csr).Status })
	}
	agents.Wait()
	close(statuses)
	counts := map[int]int{}
	for status := range statuses {
		counts[status]++
	}
	assert.Equal(t, map[int]int{http.StatusOK: 1, http.StatusBadRequest: 19}, counts)
	assert.Equal(t, []pb.State{pb.State_STATE_REQUESTED}, states(t, a, "web1"))
}

func TestAgentsLearnWhyARequestIsRefused(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	for name, csr := range map[string][]byte{"web1": []byte("not a request"), "../x": fleettest.CSR(t, "../x", fleettest.NewKey(t))} {
		reply := f.Submit(name, csr)
		assert.Equal(t, http.StatusBadRequest, reply.Status)
		assert.Equal(t, a.Puppet().Submit(name, csr).Body, reply.Body)
	}
	assert.Equal(t, http.StatusOK, f.Submit("web1", fleettest.CSR(t, "web1", fleettest.NewKey(t))).Status)
}

func TestRenewalIsForwardedAndAdministrationIsNot(t *testing.T) {
	a := fleettest.StartAuthority(t)
	host := a.Enrol("web1")
	f := startFrontend(t, a, "fe1")

	reply := a.Puppet(host).At(f.address).Do(http.MethodPost, "certificate_renewal", nil)
	require.Equal(t, http.StatusOK, reply.Status, reply.Body)
	assert.Equal(t, a.Puppet().Get("certificate/web1").Body, reply.Body)
	assert.NotEqual(t, host.Leaf.Raw, a.Puppet().Certificate("web1").Raw)

	reply = a.Puppet(fleettest.Credentials(t, a.Dir, pb.Role_ROLE_ADMIN)).At(f.address).Do(http.MethodDelete, "certificate_status/web1", nil)
	assert.Equal(t, http.StatusForbidden, reply.Status)
	assert.Contains(t, reply.Body, "the authority, 127.0.0.1")
}
