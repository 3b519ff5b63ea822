package authority_test

import (
	"context"
	"crypto/x509"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
	"github.com/fleetpki/fleetpki/proxy"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

func TestOnPostgreSQL(t *testing.T) {
	server := pgtest.Start(t)
	for _, test := range []struct {
		name string
		run  func(*testing.T, *pgtest.Server)
	}{
		{"revocations at both", func(t *testing.T, server *pgtest.Server) { testRevocationsAtBoth(t, server, 0) }},
		{"revocations at both beside a long CRL", func(t *testing.T, server *pgtest.Server) { testRevocationsAtBoth(t, server, 500) }},
		{"each revokes its own listener", testListenersAtBoth},
		{"one has a wrong clock", testClocksAtBoth},
		{"the shorter CRL holds at both", testCRLTTLAtBoth},
		{"a catalog follows the other", testCatalogAtBoth},
		{"a CRL that is pending", testPendingCRL},
		{"an overtaken change", testOvertaken},
		{"reports and streams", testSharedReports},
		{"the reload queue", testReloadQueueAtBoth},
		{"one loses its database", testLostDatabase},
		{"one has a Puppet admin", testPuppetAdminOfOne},
		{"a policy holds at both", testPolicyAtBoth},
		{"sightings are shared", testSharedSightings},
		{"a roll call reaches the other's frontends", testRollCallAtBoth},
		{"a new master_sign key waits for both", testSigningRotationAtBoth},
		{"a pool spans both", testPoolAtBoth},
		{"racing inits", testRacingInits},
		{"import", testImportIntoDatabase},
		{"restart", testDatabaseRestart},
		{"no standby", testNoStandby},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(t, server) })
	}
}

func startPair(t *testing.T, url string) (a, b *fleettest.Authority) {
	t.Helper()
	a = fleettest.StartAuthorityOn(t, url)
	return a, a.StartPeer(url)
}

func location(t *testing.T, url string) *postgres.URL {
	t.Helper()
	at, err := postgres.Parse(url)
	require.NoError(t, err)
	return at
}

func stateAt(t *testing.T, url string) *state.DB {
	t.Helper()
	backend, err := postgres.Open(t.Context(), location(t, url))
	require.NoError(t, err)
	db, err := state.Open(t.Context(), backend, time.Now)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	return db
}

func soon(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(3 * time.Minute); !holds(); time.Sleep(20 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "gave up waiting until %s", what)
	}
}

func connected(t *testing.T, at *fleettest.Authority, name string) bool {
	t.Helper()
	status, err := at.Admin.Status(t.Context(), &pb.StatusRequest{})
	require.NoError(t, err)
	for _, f := range status.GetFrontends() {
		if f.GetName() == name {
			return f.GetConnected()
		}
	}
	return false
}

// watch connects a new frontend, which then reports only what the test sends.
func watch(t *testing.T, at *fleettest.Authority, name string) pb.FrontendService_WatchClient {
	t.Helper()
	stream, err := frontend(at, name).Watch(t.Context())
	require.NoError(t, err)
	require.NoError(t, stream.Send(&pb.WatchRequest{Report: &pb.Report{}}))
	return stream
}

func endOf(stream pb.FrontendService_WatchClient) error {
	for {
		if _, err := stream.Recv(); err != nil {
			return err
		}
	}
}

func testRevocationsAtBoth(t *testing.T, server *pgtest.Server, earlier int) {
	url := server.NewDatabase()
	a, b := startPair(t, url)
	_, err := stateAt(t, url).Change(t.Context(), &pb.Actor{}, func(tx *state.Tx) error {
		for n := range earlier {
			tx.PutIssuance(&pb.Issuance{IssuerId: tx.Chain().GetIssuerIds()[0], Serial: fmt.Appendf(nil, "%016d", n), Revocation: &pb.Revocation{Time: timestamppb.Now()}})
		}
		return nil
	})
	require.NoError(t, err)
	pair, certs := []*fleettest.Authority{a, b}, make([]*x509.Certificate, 24)
	for i := range certs {
		certs[i] = pair[i/2%2].Enrol(fmt.Sprint("web", i)).Leaf
	}
	var lists sync.Map
	var revokers sync.WaitGroup
	for side := range 4 {
		revokers.Go(func() {
			other := pair[1-side%2].Puppet()
			for i := side; i < len(certs); i += 4 {
				_, err := pair[side%2].Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names(fmt.Sprint("web", i))})
				assert.NoError(t, err) //nolint:testifylint // require must not run outside the test's goroutine.
				assert.True(t, other.Lists(certs[i]), "web%d", i)
				crl := other.CRLs()[0]
				first, _ := lists.LoadOrStore(crl.Number.String(), crl.Raw)
				assert.Equal(t, first, crl.Raw, "two lists with one number")
			}
		})
	}
	revokers.Wait()
	assert.Len(t, a.Puppet().CRLs()[0].RevokedCertificateEntries, earlier+len(certs))
	assert.Equal(t, a.Puppet().CRLs()[0].Raw, b.Puppet().CRLs()[0].Raw)
}

func testNoStandby(t *testing.T, server *pgtest.Server) {
	url := server.NewDatabase()
	a := fleettest.StartAuthorityOn(t, url)
	unlisted, cert := a.Enrol("web1").Leaf, a.Enrol("web2").Leaf
	a.Stop()
	revokeWithoutCRL(t, url, unlisted)
	server.Set("synchronous_standby_names", "*")
	defer server.Set("synchronous_standby_names", "")
	a.Start()
	revoke := &pb.RevokeRequest{Selection: fleettest.Names("web2")}
	for range 2 {
		_, err := a.Admin.Revoke(t.Context(), revoke)
		requireKind(t, err, errkind.Unavailable, "synchronous standby is not connected")
	}
	assert.False(t, a.Puppet().Lists(cert))
	soon(t, "the standby is a finding", func() bool {
		status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
		return err == nil && slices.ContainsFunc(status.GetFindings(), func(f *pb.HealthFinding) bool { return f.GetCode() == "database-standby" })
	})

	server.Set("synchronous_standby_names", "")
	soon(t, "the CRL that was pending is signed", func() bool { return a.Puppet().Lists(unlisted) })
	assert.Equal(t, []pb.Result{changed}, results(outcomes(t)(a.Admin.Revoke(t.Context(), revoke))))
}

func testPendingCRL(t *testing.T, server *pgtest.Server) {
	url := server.NewDatabase()
	a := fleettest.StartAuthorityOn(t, url)
	cert, agent := a.Enrol("web1").Leaf, a.Puppet()
	revokeWithoutCRL(t, url, cert)
	soon(t, "the CRL lists it", func() bool { return agent.Lists(cert) })
}

// revokeWithoutCRL does what an authority has done that dies between its two commits.
func revokeWithoutCRL(t *testing.T, url string, cert *x509.Certificate) {
	t.Helper()
	dying := stateAt(t, url)
	_, err := dying.Change(t.Context(), &pb.Actor{}, func(tx *state.Tx) error {
		issuance := tx.Issuance(ca.IssuerID(dying.Trust().Issuers[0]), cert.SerialNumber.Bytes())
		issuance.Revocation = &pb.Revocation{Time: timestamppb.Now()}
		tx.PutIssuance(issuance)
		return nil
	})
	require.NoError(t, err)
}

func testOvertaken(t *testing.T, server *pgtest.Server) {
	url := server.NewDatabase()
	a := fleettest.StartAuthorityOn(t, url)
	slow := stateAt(t, url)
	slow.TrustLock().Lock()
	defer slow.TrustLock().Unlock()
	held := func() []*pb.CRL {
		set, err := state.Read(t.Context(), slow, (*state.View).CRLs)
		require.NoError(t, err)
		return set.GetCrls()
	}
	put := func(crls []*pb.CRL) error {
		_, err := slow.Change(t.Context(), &pb.Actor{}, func(tx *state.Tx) error {
			tx.PutCRLs(crls...)
			return nil
		})
		return err
	}
	older := held()
	a.Enrol("web1")
	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")}))
	require.ErrorIs(t, put(older), state.ErrOvertaken)
	require.NoError(t, put(held()))

	_, err := stateAt(t, url).Change(t.Context(), &pb.Actor{}, func(tx *state.Tx) error {
		chain := tx.Chain()
		chain.Bundle = append(chain.GetBundle(), '\n')
		tx.PutChain(chain)
		return nil
	})
	require.NoError(t, err)
	require.ErrorIs(t, put(held()), state.ErrOvertaken, "the chain is no longer the one that it built on")
}

func testSharedReports(t *testing.T, server *pgtest.Server) {
	a, b := startPair(t, server.NewDatabase())
	stream := watch(t, b, "m1")
	soon(t, "the other authority sees it", func() bool { return connected(t, a, "m1") })

	a.Enrol("web1")
	head := revision(t, a)
	waiting, err := a.Admin.Await(t.Context(), &pb.AwaitRequest{Revision: head})
	require.NoError(t, err)
	progress, err := waiting.Recv()
	require.NoError(t, err)
	require.Len(t, progress.GetStragglers(), 1)
	report := &pb.Report{}
	for report.GetRevision() < head {
		page, err := stream.Recv()
		require.NoError(t, err)
		report.Revision += uint64(len(page.GetEntries()))
		report.CrlGeneration = max(report.GetCrlGeneration(), page.GetCrls().GetGeneration())
	}
	require.NoError(t, stream.Send(&pb.WatchRequest{Report: report}))
	progress, err = waiting.Recv()
	require.NoError(t, err)
	require.Empty(t, progress.GetStragglers())

	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: "m1", Kind: pb.Kind_KIND_FRONTEND}}}}))
	requireKind(t, endOf(stream), errkind.Unauthenticated, "revoked")
}

func testLostDatabase(t *testing.T, server *pgtest.Server) {
	url := server.NewDatabase()
	server.Exec("CREATE ROLE second LOGIN SUPERUSER PASSWORD '" + pgtest.Password + "'")
	a := fleettest.StartAuthorityOn(t, url)
	b := a.StartPeer(strings.Replace(url, pgtest.User+"@", "second@", 1))
	both := []string{b.GRPCAddress, a.GRPCAddress}

	ctx, stop := context.WithCancel(t.Context())
	config := proxy.Config{Dir: t.TempDir(), Authorities: both, TokenFile: a.TokenFile(pb.Role_ROLE_FRONTEND, "roams"), Listen: "127.0.0.1:0"}
	var running sync.WaitGroup
	running.Go(func() { assert.NoError(t, proxy.Run(ctx, config)) })
	defer running.Wait()
	defer stop()
	stranded := watch(t, b, "stranded")
	soon(t, "both are connected", func() bool { return connected(t, a, "roams") && connected(t, a, "stranded") })
	admin := func() pb.AdminServiceClient {
		conn, err := client.Open(a.Dir, pb.Role_ROLE_ADMIN, both)
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		return pb.NewAdminServiceClient(conn)
	}
	early := admin()
	require.Empty(t, list(t, early, &pb.ListRequest{}))

	server.Exec("ALTER ROLE second NOLOGIN")
	server.Exec("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE usename = 'second'")
	requireKind(t, endOf(stranded), errkind.Unavailable, "database")
	assert.Equal(t, http.StatusServiceUnavailable, b.Puppet().Get("certificate_revocation_list/ca").Status)
	a.Enrol("web1")
	decision, err := early.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")})
	require.NoError(t, err)
	waiting, err := admin().Await(t.Context(), &pb.AwaitRequest{Revision: decision.GetDecision().GetRevision()})
	require.NoError(t, err)
	soon(t, "only the frontend with one address is behind", func() bool {
		progress, err := waiting.Recv()
		require.NoError(t, err)
		behind := progress.GetStragglers()
		return len(behind) == 1 && behind[0].GetName() == "stranded" && strings.Contains(behind[0].GetReason(), "not connected")
	})

	server.Exec("ALTER ROLE second LOGIN")
	assert.Len(t, b.Puppet().CRLs()[0].RevokedCertificateEntries, 1)
}

func testRacingInits(t *testing.T, server *pgtest.Server) {
	at := location(t, server.NewDatabase())
	dirs, errs := []string{t.TempDir(), t.TempDir()}, make([]error, 2)
	var racers sync.WaitGroup
	for i, dir := range dirs {
		racers.Go(func() {
			_, errs[i] = offline.Init(t.Context(), offline.InitOptions{Dir: dir, Store: at, KeyType: ca.ECP256})
		})
	}
	racers.Wait()
	winner, loser := 0, 1
	if errs[0] != nil {
		winner, loser = 1, 0
	}
	require.NoError(t, errs[winner])
	require.ErrorIs(t, errs[loser], postgres.ErrNotEmpty)
	assert.NoDirExists(t, datadir.Dir(dirs[loser]).SigningKeys())
	fleettest.ServeAuthority(t, dirs[winner]).Enrol("web1")
}

func testImportIntoDatabase(t *testing.T, server *pgtest.Server) {
	old, dir, url := fleettest.NewOldCA(t, fleettest.NewKey(t)), filepath.Join(t.TempDir(), "new"), server.NewDatabase()
	old.Sign("web1")
	_, err := offline.ImportPuppet(t.Context(), old.Options(dir))
	require.NoError(t, err)
	_, err = offline.MoveStore(t.Context(), dir, location(t, url))
	require.NoError(t, err)

	a := fleettest.ServeAuthority(t, dir)
	b := a.StartPeer(url)
	watch(t, b, "m1")
	soon(t, "the peer has been heard of", func() bool { return connected(t, a, "m1") })
	a.Stop()
	old.Sign("web2")
	_, err = offline.ImportPuppet(t.Context(), old.Options(dir))
	require.ErrorContains(t, err, "stop every one")
	b.Stop()
	_, err = offline.ImportPuppet(t.Context(), old.Options(dir))
	require.NoError(t, err)
	assert.NoFileExists(t, datadir.Dir(dir).Store())
	b.Start()
	assert.Equal(t, map[string]pb.State{"web1": pb.State_STATE_SIGNED, "web2": pb.State_STATE_SIGNED}, fleettest.HostStates(t, b))
}

func testDatabaseRestart(t *testing.T, server *pgtest.Server) {
	a, b := startPair(t, server.NewDatabase())
	cert := a.Enrol("web1").Leaf
	server.Stop()
	revoke := &pb.RevokeRequest{Selection: fleettest.Names("web1")}
	_, err := b.Admin.Revoke(t.Context(), revoke)
	requireKind(t, err, errkind.Unavailable, "database")
	server.Restart()
	assert.Equal(t, []pb.Result{changed}, results(outcomes(t)(b.Admin.Revoke(t.Context(), revoke))))
	assert.True(t, a.Puppet().Lists(cert))
}

func TestRotationWithTwoAuthorities(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	for name, run := range map[string]func(*testing.T, *fleettest.Authority, *fleettest.Authority){
		"one lacks the key":    testPeerLacksKey,
		"activated by force":   testPeerCannotSign,
		"one keeps the old CA": testPeerKeepsOldCA,
		"one is away":          testPeerIsAway,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, b := startPair(t, server.NewDatabase())
			root := outsideRoot(t, a, true, func(*x509.Certificate) {})
			_, err := caService(t, a).RotateCA(t.Context(), &pb.RotateCARequest{Step: pb.Step_STEP_PUBLISH, Signed: root})
			require.NoError(t, err)
			run(t, a, b)
		})
	}
}

func step(t *testing.T, a *fleettest.Authority, step pb.Step) error {
	t.Helper()
	_, err := caService(t, a).RotateCA(t.Context(), &pb.RotateCARequest{Step: step, NoRevoke: true, AllowUnknown: true})
	return err
}

// copyKey gives to the key of the CA that leads from's bundle.
func copyKey(t *testing.T, from, to *fleettest.Authority) {
	t.Helper()
	id := ca.IssuerID(chainIn(t, from.Dir)[0])
	key, err := os.ReadFile(custody.Path(datadir.Dir(from.Dir), id))
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(custody.Path(datadir.Dir(to.Dir), id), key, 0o600))
}

// awaitFinding returns the finding with a code that at lists about another authority.
func awaitFinding(t *testing.T, at, about *fleettest.Authority, code string) (found *pb.HealthFinding) {
	t.Helper()
	soon(t, code+" is listed", func() bool {
		status, err := at.Admin.Status(t.Context(), &pb.StatusRequest{})
		require.NoError(t, err)
		i := slices.IndexFunc(status.GetFindings(), func(f *pb.HealthFinding) bool {
			return f.GetCode() == code && strings.HasSuffix(f.GetSubject(), ":"+about.Dir)
		})
		if i >= 0 {
			found = status.GetFindings()[i]
		}
		return i >= 0
	})
	return found
}

func adminAt(t *testing.T, dir string, addresses ...string) *client.Client {
	t.Helper()
	conn, err := client.Open(dir, pb.Role_ROLE_ADMIN, addresses)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func serving(t *testing.T, a *fleettest.Authority) bool {
	t.Helper()
	reply, err := healthpb.NewHealthClient(adminAt(t, a.Dir)).Check(t.Context(), &healthpb.HealthCheckRequest{})
	require.NoError(t, err)
	return reply.GetStatus() == healthpb.HealthCheckResponse_SERVING
}

func testPeerLacksKey(t *testing.T, a, b *fleettest.Authority) {
	requireKind(t, step(t, a, pb.Step_STEP_ACTIVATE), errkind.Conflict, b.Dir+": it cannot sign with the new key")
	awaitFinding(t, a, b, "authority-key")
	assert.True(t, serving(t, b), "the old CA still signs")

	copyKey(t, a, b)
	soon(t, "the new CA signs", func() bool { return step(t, a, pb.Step_STEP_ACTIVATE) == nil })
	soon(t, "the old CA is retired", func() bool { return step(t, a, pb.Step_STEP_RETIRE) == nil })
	require.NoError(t, listenerIn(t, b.Dir).CheckSignatureFrom(chainIn(t, a.Dir)[0]))

	key, err := ca.RSA2048.Generate()
	require.NoError(t, err)
	text, err := keyfile.Encode(key)
	require.NoError(t, err)
	a.Admin = pb.NewAdminServiceClient(adminAt(t, a.Dir)) // The first connection's CA is retired.
	_, err = a.Admin.ImportMasterSigning(t.Context(), &pb.ImportMasterSigningRequest{PrivateKey: text})
	require.NoError(t, err)
	soon(t, "master_sign is missed", func() bool { return strings.Contains(awaitFinding(t, a, b, "authority-key").GetCause(), "master_sign") })
}

func testPeerCannotSign(t *testing.T, a, b *fleettest.Authority) {
	_, dir := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"})
	conn, err := client.Open(dir, pb.Role_ROLE_FRONTEND, []string{b.GRPCAddress, a.GRPCAddress})
	require.NoError(t, err)
	defer conn.Close()
	_, err = pb.NewIdentityServiceClient(conn).Renew(t.Context(), &pb.RenewRequest{})
	require.NoError(t, err)

	rotate(t, a, pb.Step_STEP_ACTIVATE)
	assert.False(t, serving(t, b))
	health, err := b.HTTP().Get("https://" + b.PuppetAddress + "/status/v1/simple")
	require.NoError(t, err)
	require.NoError(t, health.Body.Close())
	assert.Equal(t, http.StatusServiceUnavailable, health.StatusCode)
	_, err = pb.NewIdentityServiceClient(adminAt(t, b.Dir)).Renew(t.Context(), &pb.RenewRequest{})
	requireKind(t, err, errkind.Unavailable, "cannot use its signing key")
	assert.NotContains(t, err.Error(), b.Dir)
	_, err = pb.NewIdentityServiceClient(conn).Renew(t.Context(), &pb.RenewRequest{})
	require.NoError(t, err, "the frontend goes to the one that can sign")

	copyKey(t, a, b)
	soon(t, "it has moved to the new CA", func() bool { return listenerIn(t, b.Dir).CheckSignatureFrom(chainIn(t, a.Dir)[0]) == nil })
	assert.NoError(t, b.Enrol("web1").Leaf.CheckSignatureFrom(chainIn(t, a.Dir)[0]))
}

func testPeerKeepsOldCA(t *testing.T, a, b *fleettest.Authority) {
	copyKey(t, a, b)
	tls := datadir.Dir(b.Dir).Listener()
	require.NoError(t, os.RemoveAll(tls))
	require.NoError(t, os.WriteFile(tls, nil, 0o600))
	soon(t, "the new CA signs", func() bool { return step(t, a, pb.Step_STEP_ACTIVATE) == nil })
	requireKind(t, step(t, a, pb.Step_STEP_RETIRE), errkind.Conflict, b.Dir+": it still serves under the old CA")
	awaitFinding(t, a, b, "authority-old-ca")
}

func testPeerIsAway(t *testing.T, a, b *fleettest.Authority) {
	forget := func(name string) (bool, error) {
		reply, err := caService(t, a).ForgetAuthority(t.Context(), &pb.ForgetAuthorityRequest{Name: name})
		return reply.GetChanged(), err
	}
	name := awaitFinding(t, a, b, "authority-key").GetSubject()
	_, err := forget(name)
	requireKind(t, err, errkind.Conflict, "still serves")
	_, err = forget("nobody:/")
	requireKind(t, err, errkind.NotFound, "no authority")

	b.Stop()
	assert.Equal(t, pb.Level_LEVEL_UNKNOWN, awaitFinding(t, a, b, "authority-away").GetLevel())
	requireKind(t, step(t, a, pb.Step_STEP_ACTIVATE), errkind.Conflict, "store forget")
	for _, want := range []bool{true, false} {
		changed, err := forget(name)
		require.NoError(t, err)
		assert.Equal(t, want, changed)
	}
	assert.True(t, isOnCRL(t, a, listenerIn(t, b.Dir)))
	require.NoError(t, step(t, a, pb.Step_STEP_ACTIVATE))
}

func testPuppetAdminOfOne(t *testing.T, server *pgtest.Server) {
	url := server.NewDatabase()
	a := fleettest.StartAuthorityOn(t, url)
	a.StartPeer(url, func(o *authority.Options) { o.PuppetAdmins = []string{"foreman"} })
	submit(t, a, "foreman")
	all := &pb.Selection{Targets: []*pb.Target{{Name: "foreman", Matched: true}}}
	assert.Equal(t, []pb.Result{refused}, results(outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: all}))))
}

func testPolicyAtBoth(t *testing.T, server *pgtest.Server) {
	a, b := startPair(t, server.NewDatabase())
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "root"})
	for i, tt := range []struct {
		names string
		want  int
	}{{"web*", http.StatusOK}, {"db*", http.StatusNotFound}} {
		_, err := pb.NewPolicyServiceClient(conn).SetPolicy(t.Context(), &pb.SetPolicyRequest{Text: "rules: [{name: here, from: 127.0.0.0/8, names: '" + tt.names + "'}]"})
		require.NoError(t, err)
		name := fmt.Sprint("web", i)
		submit(t, b, name)
		assert.Equal(t, tt.want, b.Puppet().Get("certificate/"+name).Status)
	}
}

func testSharedSightings(t *testing.T, server *pgtest.Server) {
	a, b := startPair(t, server.NewDatabase())
	require.Equal(t, http.StatusOK, b.Puppet(a.Enrol("db1")).Get("/puppet-ca/v1/expirations").Status)
	soon(t, "the other authority knows of the visit", func() bool { return show(t, a, "db1").GetEntries()[0].GetLastSeen() != nil })

	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "root"})
	_, err := pb.NewPolicyServiceClient(conn).SetPolicy(t.Context(), &pb.SetPolicyRequest{Text: "rules: [{name: web, from: 127.0.0.0/8, names: 'web*', retire_after: 1s}]"})
	require.NoError(t, err)
	require.Equal(t, http.StatusOK, a.Puppet().Submit("web1", fleettest.CSR(t, "web1", fleettest.NewKey(t))).Status)
	soon(t, "it is retired", func() bool { return len(show(t, b, "web1").GetEntries()) == 0 })

	b.Stop()
	soon(t, "nobody knows what the other would have seen", func() bool {
		return len(list(t, a.Admin, &pb.ListRequest{NotSeen: durationpb.New(time.Second)})) == 0
	})
	assert.Len(t, show(t, a, "web1").GetHistory(), 4, "requested, signed, revoked and cleaned, once each")
}
