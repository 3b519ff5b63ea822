package authority_test

import (
	"bytes"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func withAltNames(names ...string) func(*x509.CertificateRequest) {
	return func(r *x509.CertificateRequest) { r.DNSNames = names }
}

func submit(t *testing.T, a *fleettest.Authority, name string, change ...func(*x509.CertificateRequest)) {
	t.Helper()
	reply := a.Puppet().Submit(name, fleettest.CSR(t, name, fleettest.NewKey(t), change...))
	require.Equal(t, http.StatusOK, reply.Status, reply.Body)
}

func TestTwentyRequestsForOneNameLeaveOne(t *testing.T) {
	a := fleettest.StartAuthority(t)
	agent, before := a.Puppet(), revision(t, a)
	var csrs [20][]byte
	var statuses [20]int
	var wg sync.WaitGroup
	for i := range csrs {
		csrs[i] = fleettest.CSR(t, "web1", fleettest.NewKey(t))
		wg.Go(func() { statuses[i] = agent.Submit("web1", csrs[i]).Status })
	}
	wg.Wait()

	var winners []string
	for i, status := range statuses {
		if status == http.StatusOK {
			winners = append(winners, string(csrs[i]))
		} else {
			assert.Equal(t, http.StatusBadRequest, status)
		}
	}
	assert.Equal(t, []string{agent.Get("certificate_request/web1").Body}, winners)
	assert.Equal(t, before+1, revision(t, a))
}

func TestConcurrentSigningIssuesOneCertificate(t *testing.T) {
	a := fleettest.StartAuthority(t)
	submit(t, a, "web1")
	var all [10]*pb.Outcome
	var wg sync.WaitGroup
	for i := range all {
		wg.Go(func() {
			all[i] = outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("web1")}))[0]
		})
	}
	wg.Wait()
	for _, outcome := range all {
		assert.Equal(t, ca.Fingerprint(a.Puppet().Certificate("web1").Raw), outcome.GetFingerprint())
	}
	assert.Equal(t, []string{"REQUESTED", "SIGNED"}, actions(show(t, a, "web1")))
}

func TestRepeatsAndRefusalsAppendNothing(t *testing.T) {
	a := fleettest.StartAuthority(t)
	agent, csr := a.Puppet(), fleettest.CSR(t, "web1", fleettest.NewKey(t))
	agent.Submit("web1", csr)
	before := revision(t, a)
	for range 3 {
		assert.Equal(t, http.StatusBadRequest, agent.Submit("web1", csr).Status)
		assert.Equal(t, http.StatusBadRequest, agent.Submit("web1", fleettest.CSR(t, "web1", fleettest.NewKey(t))).Status)
	}
	assert.Equal(t, before, revision(t, a))

	shown := show(t, a, "web1")
	require.Equal(t, []string{"REQUESTED", "REFUSED"}, actions(shown))
	assert.Contains(t, shown.GetHistory()[1].GetEvent().GetDetail(), "for another key")
	assert.Equal(t, "127.0.0.1", shown.GetHistory()[1].GetActor().GetSource())
}

func TestHistoryNamesFrontendAndAdmin(t *testing.T) {
	a := fleettest.StartAuthority(t)
	_, err := frontend(a, "fe1").Submit(t.Context(), &pb.SubmitRequest{Name: "web1", Source: "192.0.2.7", Csr: fleettest.CSR(t, "web1", fleettest.NewKey(t))})
	require.NoError(t, err)
	alice, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "alice@example.com"})
	outcomes(t)(pb.NewAdminServiceClient(alice).Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("web1")}))

	history := show(t, a, "web1").GetHistory()
	require.Len(t, history, 2)
	assert.Equal(t, "fe1", history[0].GetActor().GetFrontend())
	assert.Equal(t, "192.0.2.7", history[0].GetActor().GetSource())
	assert.Equal(t, "alice@example.com", history[1].GetActor().GetName())
}

func TestOneBadTargetDoesNotStopTheOthers(t *testing.T) {
	a := fleettest.StartAuthority(t)
	submit(t, a, "lb1", withAltNames("puppet"))
	submit(t, a, "web1")
	before := revision(t, a)

	all := outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("lb1", "WEB1", "web1", "web1")}))
	assert.Equal(t, []pb.Result{refused, missing, changed, unchanged}, results(all))
	assert.Contains(t, all[0].GetMessage(), "--allow-alt-names")
	assert.Contains(t, all[1].GetMessage(), `did you mean "web1"`)
	assert.Equal(t, before+1, revision(t, a))

	outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("lb1"), AllowAltNames: true}))
	assert.ElementsMatch(t, []string{"puppet", "lb1"}, a.Puppet().Certificate("lb1").DNSNames)
}

func TestFingerprintPinsTheDecision(t *testing.T) {
	a := fleettest.StartAuthority(t)
	sign := func(fingerprint string) pb.Result {
		return outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: pinned(fingerprint)}))[0].GetResult()
	}
	submit(t, a, "web1")
	reviewed := show(t, a, "web1").GetEntries()[0].GetFingerprint()
	outcomes(t)(a.Admin.Reject(t.Context(), &pb.RejectRequest{Selection: pinned(reviewed)}))
	submit(t, a, "web1")
	current := show(t, a, "web1").GetEntries()[0].GetFingerprint()

	assert.Equal(t, refused, sign(reviewed))
	assert.Equal(t, refused, sign(":"))
	assert.Equal(t, changed, sign(current))
	assert.Equal(t, unchanged, sign(current))
	assert.Equal(t, refused, sign(reviewed))
	assert.Equal(t, []pb.Result{refused}, results(outcomes(t)(a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: pinned(reviewed)}))))
}

func TestDryRunChangesNothing(t *testing.T) {
	a := fleettest.StartAuthority(t)
	submit(t, a, "new1")
	cert := a.Enrol("web1").Leaf
	before := revision(t, a)
	dry := func(name string) *pb.Selection {
		return &pb.Selection{Targets: []*pb.Target{{Name: name}}, DryRun: true}
	}

	assert.Equal(t, []pb.Result{changed}, results(outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: dry("new1")}))))
	assert.Equal(t, []pb.Result{changed}, results(outcomes(t)(a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: dry("web1")}))))
	assert.Equal(t, before, revision(t, a))
	assert.Equal(t, []string{"new1 REQUESTED", "web1 SIGNED"}, rows(list(t, a.Admin, &pb.ListRequest{})))
	assert.False(t, a.Puppet().Lists(cert))
}

func TestEachRevocationIsInTheVeryNextCRL(t *testing.T) {
	a := fleettest.StartAuthority(t)
	agent := a.Puppet()
	var certs []*x509.Certificate
	for i := range 20 {
		certs = append(certs, a.Enrol(fmt.Sprint("web", i)).Leaf)
	}
	var wg sync.WaitGroup
	for _, cert := range certs {
		wg.Go(func() {
			outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names(cert.Subject.CommonName), Reason: 1}))
			assert.True(t, agent.Lists(cert))
		})
	}
	wg.Wait()

	crl := agent.CRLs()[0]
	assert.Len(t, crl.RevokedCertificateEntries, len(certs))
	assert.Equal(t, 1, crl.RevokedCertificateEntries[0].ReasonCode)
	assert.Equal(t, []pb.Result{unchanged}, results(outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web0")}))))
	assert.Equal(t, crl.Raw, agent.CRLs()[0].Raw)
}

func TestCleanRevokesAndFreesTheName(t *testing.T) {
	a := fleettest.StartAuthority(t)
	old := a.Enrol("web1").Leaf
	outcomes(t)(a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: fleettest.Names("web1")}))
	assert.Empty(t, list(t, a.Admin, &pb.ListRequest{}))

	rebuilt := a.Enrol("web1").Leaf
	a.Stop()
	a.Start()
	assert.True(t, a.Puppet().Lists(old))
	assert.False(t, a.Puppet().Lists(rebuilt))
	assert.Equal(t, []string{"REQUESTED", "SIGNED", "REVOKED", "CLEANED", "REQUESTED", "SIGNED"}, actions(show(t, a, "web1")))
}

func TestListFiltersAndPages(t *testing.T) {
	a := fleettest.StartAuthority(t)
	agent, key := a.Puppet(), fleettest.NewKey(t)
	var wg sync.WaitGroup
	for worker := range 10 {
		wg.Go(func() {
			for i := range 45 {
				name := fmt.Sprintf("n%d%02d", worker, i)
				agent.Submit(name, fleettest.CSR(t, name, key))
			}
		})
	}
	wg.Wait()
	outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("n000"), Ttl: durationpb.New(10 * day)}))
	outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("n001", "n944")}))
	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("n001")}))

	all := rows(list(t, a.Admin, &pb.ListRequest{}))
	assert.Len(t, all, 450)
	assert.IsIncreasing(t, all)
	assert.Len(t, list(t, a.Admin, &pb.ListRequest{States: []pb.State{pb.State_STATE_REQUESTED, pb.State_STATE_REVOKED}}), 448)
	assert.Empty(t, list(t, a.Admin, &pb.ListRequest{States: []pb.State{pb.State_STATE_PENDING}}))
	assert.Equal(t, []string{"n044 REQUESTED", "n944 SIGNED"}, rows(list(t, a.Admin, &pb.ListRequest{Pattern: "n[09]44"})))
	assert.Equal(t, []string{"n000 SIGNED"}, rows(list(t, a.Admin, &pb.ListRequest{ExpiresBefore: timestamppb.New(time.Now().Add(30 * day))})))
}

func TestRequestRateIsPerSource(t *testing.T) {
	a := fleettest.StartAuthority(t, func(o *authority.Options) {
		frozen := time.Now()
		o.RequestRate, o.Now = 3, func() time.Time { return frozen }
	})
	via := frontend(a, "fe1")
	ask := func(source, name string) error {
		_, err := via.Submit(t.Context(), &pb.SubmitRequest{Name: name, Source: source, Csr: fleettest.CSR(t, name, fleettest.NewKey(t))})
		return err
	}
	for i := range 3 {
		require.NoError(t, ask(fmt.Sprint("2001:db8::", i+1), fmt.Sprint("web", i)))
	}
	require.ErrorContains(t, ask("2001:db8::9", "web9"), "--request-rate")
	require.NoError(t, ask("192.0.2.1", "web9"))
}

func TestAutosignNeverAdmitsServersOrAdmins(t *testing.T) {
	a := fleettest.StartAuthority(t, func(o *authority.Options) {
		o.Autosign, o.AllowAltNames, o.Names, o.PuppetAdmins = "true", true, []string{"ca.example.test"}, []string{"Foreman"}
	})
	a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "c1", AltNames: []string{"puppet"}})
	for _, name := range []string{"ca.example.test", "localhost", "c1", "puppet", "foreman"} {
		submit(t, a, name)
	}
	submit(t, a, "sly", withAltNames("PUPPET"))
	before := revision(t, a)
	submit(t, a, "web1", withAltNames("www"))

	assert.Equal(t, []string{"web1 SIGNED"}, rows(list(t, a.Admin, &pb.ListRequest{States: []pb.State{pb.State_STATE_SIGNED}})))
	assert.Equal(t, before+1, revision(t, a))
	assert.Contains(t, show(t, a, "sly").GetEntries()[0].GetNote(), "puppet is a name of an authority or a frontend")
}

func TestAutosignHoldsAltNamesForApproval(t *testing.T) {
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.Autosign = "true" })
	submit(t, a, "lb1", withAltNames("www"))
	assert.Contains(t, show(t, a, "lb1").GetEntries()[0].GetNote(), "fleetpki sign --allow-alt-names lb1")
	assert.Equal(t, http.StatusNotFound, a.Puppet().Get("certificate/lb1").Status)
}

func TestAutosignRaceIssuesOneCertificate(t *testing.T) {
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.Autosign = "true" })
	agent := a.Puppet()
	var admitted atomic.Int32
	var wg sync.WaitGroup
	for range 20 {
		csr := fleettest.CSR(t, "web1", fleettest.NewKey(t))
		wg.Go(func() {
			if agent.Submit("web1", csr).Status == http.StatusOK {
				admitted.Add(1)
			}
		})
	}
	wg.Wait()
	require.EqualValues(t, 1, admitted.Load())
	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")}))
	assert.Len(t, agent.CRLs()[0].RevokedCertificateEntries, 1)
}

func TestALargeRequestDoesNotJoinALongQueue(t *testing.T) {
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.RequestRate = 1000 })
	agent, key := a.Puppet(), fleettest.NewKey(t)
	put := func(i, size int) int {
		name := fmt.Sprint("web", i)
		template := &x509.CertificateRequest{Subject: pkix.Name{CommonName: name}}
		for member := range size >> 9 {
			template.ExtraExtensions = append(template.ExtraExtensions, pkix.Extension{Id: asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 34380, 1, 2, member}, Value: bytes.Repeat([]byte("x"), 490)})
		}
		der, err := x509.CreateCertificateRequest(rand.Reader, template, key)
		require.NoError(t, err)
		return agent.Submit(name, ca.EncodeRequest(der)).Status
	}
	for i := range 100 {
		require.Equal(t, http.StatusOK, put(i, 9<<10))
	}
	assert.Equal(t, http.StatusTooManyRequests, put(100, 9<<10))
	assert.Equal(t, http.StatusOK, put(100, 7<<10))
}
