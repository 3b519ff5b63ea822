package proxy_test

import (
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"math/big"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/state/backup"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func localAdmin(t testing.TB, a *fleettest.Authority) *client.Client {
	t.Helper()
	conn, err := client.Open(a.Dir, pb.Role_ROLE_ADMIN, nil)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	_, err = conn.RenewIfDue(t.Context(), time.Now())
	require.NoError(t, err)
	return conn
}

func backupService(t testing.TB, a *fleettest.Authority) pb.BackupServiceClient {
	t.Helper()
	return pb.NewBackupServiceClient(localAdmin(t, a))
}

func takeBackup(t testing.TB, a *fleettest.Authority) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "backup")
	_, err := backup.Take(t.Context(), backupService(t, a), path, backup.Options{
		Passphrase: "secret", WorkFactor: 4,
		Keys: func(*pb.BackupHeader) (map[string][]byte, error) { return custody.ReadArchive(datadir.Dir(a.Dir)) },
	})
	require.NoError(t, err)
	return path
}

// restore puts a backup in the authority's place, and returns the directory that it had.
func restore(t testing.TB, a *fleettest.Authority, path string) (old string) {
	t.Helper()
	a.Stop()
	old = filepath.Join(t.TempDir(), "old")
	require.NoError(t, os.Rename(a.Dir, old))
	_, err := offline.Restore(t.Context(), offline.RestoreOptions{File: path, Dir: a.Dir, Passphrase: func() (string, error) { return "secret", nil }})
	require.NoError(t, err)
	a.Start()
	return old
}

func awaitLosses(t *testing.T, a *fleettest.Authority, n int) (losses []*pb.ReportedLoss) {
	t.Helper()
	service := backupService(t, a)
	eventually(t, "the losses are reported", func() bool {
		reply, err := service.ListLosses(t.Context(), &pb.ListLossesRequest{})
		require.NoError(t, err)
		losses = reply.GetLosses()
		return len(losses) == n
	})
	return losses
}

func settle(t testing.TB, a *fleettest.Authority, letStand bool, losses ...*pb.ReportedLoss) {
	t.Helper()
	request := &pb.SettleRequest{LetStand: letStand}
	for _, loss := range losses {
		request.Ids = append(request.Ids, loss.GetId())
	}
	reply, err := backupService(t, a).Settle(t.Context(), request)
	require.NoError(t, err)
	require.Empty(t, reply.GetRefusals())
}

func (f *frontend) accepts(cert tls.Certificate) bool {
	return f.authority.Puppet(cert).At(f.address).Get("certificate/ca").Status == http.StatusOK
}

func (f *frontend) awaitSameCRLs() {
	f.t.Helper()
	const path = "certificate_revocation_list/ca"
	eventually(f.t, "the frontend serves the authority's CRLs", func() bool { return f.Get(path).Body == f.authority.Puppet().Get(path).Body })
}

func requireSoundStore(t *testing.T, a *fleettest.Authority) {
	t.Helper()
	a.Stop()
	verdict, err := offline.VerifyStopped(t.Context(), a.Dir, nil)
	require.NoError(t, err)
	require.Empty(t, verdict.GetFault())
}

func renew(t *testing.T, a *fleettest.Authority, host tls.Certificate) tls.Certificate {
	t.Helper()
	require.Equal(t, http.StatusOK, a.Puppet(host).Do(http.MethodPost, "certificate_renewal", nil).Status)
	leaf := a.Puppet().Certificate(host.Leaf.Subject.CommonName)
	return tls.Certificate{Certificate: [][]byte{leaf.Raw}, PrivateKey: host.PrivateKey, Leaf: leaf}
}

func member(kind pb.Kind, name string) *pb.Selection {
	return &pb.Selection{Targets: []*pb.Target{{Name: name, Kind: kind}}}
}

func (f *frontend) holdoverPath() string { return filepath.Join(f.config.Dir, "holdover") }

func (f *frontend) holdover() *pb.Holdover {
	held := &pb.Holdover{}
	require.NoError(f.t, proto.Unmarshal([]byte(readFile(f.t, f.holdoverPath())), held))
	return held
}

func TestARestoreUndoesNoRevocation(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	stolen := a.Enrol("stolen")
	_, adminDir := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "leaver"})
	_, frontendDir := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "gone"})
	leaver, gone := fleettest.Credentials(t, adminDir, pb.Role_ROLE_ADMIN), fleettest.Credentials(t, frontendDir, pb.Role_ROLE_FRONTEND)
	for n, id := range []string{"revoked", "cleaned", "replaced", "kept"} {
		f.enrolMinion(id, fleettest.SaltKey(t, n))
	}
	path := takeBackup(t, a)

	// The authority revokes a server certificate of its own that the backup does not know.
	replaceListener := func() *x509.Certificate {
		a.Stop()
		shown, err := tls.LoadX509KeyPair(filepath.Join(a.Dir, "tls/ec-p256.pem"), filepath.Join(a.Dir, "tls/ec-p256.pem"))
		require.NoError(t, err)
		require.NoError(t, os.RemoveAll(filepath.Join(a.Dir, "tls")))
		a.Start()
		return shown.Leaf
	}
	replaceListener()
	listener := replaceListener()
	brief, late := a.Enrol("brief"), a.Enrol("late")
	revoke(t, a, fleettest.Names("stolen", "brief", "revoked"))
	revoke(t, a, member(pb.Kind_KIND_ADMIN, "leaver"))
	revoke(t, a, member(pb.Kind_KIND_FRONTEND, "gone"))
	clean(t, a, "cleaned", "replaced")
	f.awaitEnforced()
	f.enrolMinion("replaced", fleettest.SaltKey(t, 9))
	f.awaitSameCRLs()
	served := f.CRLs()[0]

	restore(t, a, path)
	require.Positive(t, a.Puppet().CRLs()[0].Number.Cmp(served.Number))
	// The second round is after a restart, and the third after the same backup was restored again.
	for round := range 3 {
		losses := awaitLosses(t, a, 5)
		f.awaitEnforced()
		f.awaitSameCRLs()
		for _, cert := range []*x509.Certificate{stolen.Leaf, brief.Leaf, leaver.Leaf, gone.Leaf, listener} {
			require.True(t, f.Lists(cert), cert.Subject.CommonName)
		}
		require.NotEqual(t, http.StatusOK, a.Puppet(leaver).Get("certificate/ca").Status)
		require.Equal(t, []pb.State{pb.State_STATE_REVOKED}, states(t, a, "stolen"))
		require.True(t, f.accepts(late))
		for _, id := range []string{"revoked", "cleaned", "replaced"} {
			require.NoFileExists(t, f.pki("minions/"+id))
		}
		require.FileExists(t, f.pki("minions/kept"))
		status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
		require.NoError(t, err)
		for _, loss := range losses {
			require.True(t, slices.ContainsFunc(status.GetWarnings(), func(w *pb.Warning) bool {
				return w.GetKind() == pb.WarningKind_WARNING_KIND_LOSS && strings.Contains(w.GetFix(), "settle --redo -- "+loss.GetName())
			}), status.GetWarnings())
		}
		switch round {
		case 0:
			f.stop()
			f.start()
		case 1:
			restore(t, a, path)
		}
	}
	chain, err := pb.NewCAServiceClient(localAdmin(t, a)).GetChain(t.Context(), &pb.GetChainRequest{})
	require.NoError(t, err)
	require.Contains(t, chain.GetRevokedListeners(), listener.SerialNumber.Bytes(), "admins must learn of it too")

	// A new revocation does not wait for the losses.
	fresh := a.Enrol("fresh")
	revision := revoke(t, a, fleettest.Names("fresh", "revoked"))
	f.awaitEnforced()
	f.awaitInForce(revision)
	require.True(t, f.Lists(fresh.Leaf))

	settle(t, a, false, awaitLosses(t, a, 4)...)
	awaitLosses(t, a, 0)
	f.awaitKey("minions/replaced", fleettest.SaltKey(t, 9))
	require.Equal(t, late.Leaf.Raw, f.Certificate("late").Raw)
	revoke(t, a, fleettest.Names("late"))
	require.True(t, a.Puppet().Lists(late.Leaf))
	f.awaitEnforced()
	f.awaitFindings()
	requireSoundStore(t, a)
}

func TestWhatARevokedHolderGainsAfterARestoreIsRevokedToo(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	host := a.Enrol("web1")
	_, dir := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "bob"})
	path := takeBackup(t, a)
	revoke(t, a, fleettest.Names("web1"))
	revoke(t, a, member(pb.Kind_KIND_ADMIN, "bob"))
	f.awaitSameCRLs()
	f.stop()
	restore(t, a, path)
	require.Contains(t, f.awaitFindings("fault frontend-connection", "unknown restore-handover").GetSubject(), "fe1")

	renewed := renew(t, a, host)
	bob, err := client.Open(dir, pb.Role_ROLE_ADMIN, nil)
	require.NoError(t, err)
	defer bob.Close()
	join := func(text string) (string, error) {
		secret, err := token.Parse(text)
		require.NoError(t, err)
		dir := t.TempDir()
		_, err = client.Join(t.Context(), dir, pb.Role_ROLE_ADMIN, []string{a.GRPCAddress}, secret)
		return dir, err
	}
	var tokens []string
	for _, name := range []string{"bob", "later"} {
		made, err := pb.NewAdminServiceClient(bob).CreateToken(t.Context(), &pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: name}})
		require.NoError(t, err)
		tokens = append(tokens, made.GetToken())
	}
	again, err := join(tokens[0])
	require.NoError(t, err)
	_, rightful := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "bob"})

	f.start()
	f.awaitFindings()
	require.True(t, f.Lists(renewed.Leaf))
	require.True(t, f.Lists(fleettest.Credentials(t, again, pb.Role_ROLE_ADMIN).Leaf))
	require.False(t, f.Lists(fleettest.Credentials(t, rightful, pb.Role_ROLE_ADMIN).Leaf), "another admin let this one in")
	_, err = join(tokens[1])
	require.ErrorContains(t, err, "has been revoked")
	requireSoundStore(t, a)
}

func TestALostSaltRevocationIsHeldBackOnEveryMaster(t *testing.T) {
	t.Parallel()
	a, one, two := startPair(t)
	ids := []string{"mistake", "meant", "cleaned"}
	for n, id := range ids {
		one.enrolMinion(id, fleettest.SaltKey(t, n))
		two.awaitKey("minions/"+id, fleettest.SaltKey(t, n))
	}
	path := takeBackup(t, a)
	two.stop()
	revoke(t, a, fleettest.Names("mistake", "meant"))
	clean(t, a, "cleaned")
	one.awaitReplica()
	old := restore(t, a, path)
	losses := awaitLosses(t, a, 3)
	one.stop()
	two.start()
	for _, id := range ids {
		two.awaitGone("minions/" + id)
	}

	settle(t, a, false, losses[0])
	require.Empty(t, states(t, a, "cleaned"))
	_, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("meant")})
	require.NoError(t, err)
	settle(t, a, true, losses...)
	one.start()
	for _, f := range []*frontend{one, two} {
		f.awaitKey("minions/mistake", fleettest.SaltKey(t, 0))
		require.NoFileExists(t, f.pki("minions/meant"), "it was revoked anew, which --let-stand must not undo")
	}
	awaitLosses(t, a, 0)

	// The history that was left is not followed again, even with a server certificate that the restore has not revoked.
	a.Stop()
	require.NoError(t, os.RemoveAll(a.Dir))
	require.NoError(t, os.RemoveAll(filepath.Join(old, "tls")))
	require.NoError(t, os.Rename(old, a.Dir))
	a.Start()
	one.awaitLog("history is not the one this frontend followed")
	require.FileExists(t, one.pki("minions/mistake"))
}

func TestAFrontendCanInventNoRevocation(t *testing.T) {
	t.Parallel()
	a, other := fleettest.StartAuthority(t), fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	host := a.Enrol("web1")
	f.enrolMinion("m1", fleettest.SaltKey(t, 1))
	restore(t, a, takeBackup(t, a))
	f.awaitLog("handed over")
	f.stop()

	conn, err := client.Open(f.config.Dir, pb.Role_ROLE_FRONTEND, nil)
	require.NoError(t, err)
	defer conn.Close()
	service := pb.NewFrontendServiceClient(conn)
	snapshot, err := service.Snapshot(t.Context(), &pb.SnapshotRequest{})
	require.NoError(t, err)
	page, err := snapshot.Recv()
	require.NoError(t, err)
	handOver := func(part *pb.HandOverRequest) error {
		call, err := service.HandOver(t.Context())
		require.NoError(t, err)
		require.NoError(t, errors.Join(call.Send(&pb.HandOverRequest{EpochId: page.GetEpochId()}), call.Send(part)))
		_, err = call.CloseAndRecv()
		return err
	}
	chain, err := keyfile.ReadCertificates(datadir.Dir(a.Dir).Bundle())
	require.NoError(t, err)
	key := fleettest.NewKey(t)
	namesake := *chain[0]
	namesake.PublicKey = key.Public()
	forged, err := x509.CreateRevocationList(rand.Reader, &x509.RevocationList{
		Number: big.NewInt(1), RevokedCertificateEntries: []x509.RevocationListEntry{{SerialNumber: host.Leaf.SerialNumber, RevocationTime: time.Now()}},
	}, &namesake, key)
	require.NoError(t, err)
	for _, crl := range [][]byte{forged, other.Puppet().CRLs()[0].Raw, []byte("no CRL")} {
		require.ErrorContains(t, handOver(&pb.HandOverRequest{CrlPart: crl, CrlComplete: true}), "not signed by a CA of this authority")
	}
	require.NoError(t, handOver(&pb.HandOverRequest{Losses: []*pb.Loss{
		{Issuance: &pb.Issuance{IssuerId: ca.IssuerID(chain[0]), Serial: host.Leaf.SerialNumber.Bytes(), Revocation: &pb.Revocation{}}},
		{MinionId: "m1", OnRecord: true, Key: &pb.SaltKey{Text: fleettest.SaltKey(t, 1), State: pb.State_STATE_REJECTED}},
		// `settle --redo --all` would let this key in, and every `revoke` would wait for this frontend.
		{MinionId: "planted", Key: &pb.SaltKey{Text: fleettest.SaltKey(t, 2), State: pb.State_STATE_ACCEPTED}},
		{Issuance: &pb.Issuance{IssuerId: ca.IssuerID(chain[0]), Serial: []byte{7, 7}, Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "phantom"}}},
	}}))
	status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
	require.NoError(t, err)
	require.Len(t, status.GetFrontends(), 1)
	settle(t, a, true, awaitLosses(t, a, 2)[1])
	require.False(t, a.Puppet().Lists(host.Leaf))
	require.Equal(t, []pb.State{pb.State_STATE_ACCEPTED}, states(t, a, "m1"), "it had already said all that it remembered")
}

// Under a company's root, the keeper of another CA can make one below it with any date.
func TestOnlyACADirectlyUnderTheChainCountsAsUndone(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	path := takeBackup(t, a)
	made := time.Now().Add(-ca.Backdate)
	restore(t, a, path)

	issue := func(parent tls.Certificate, template *x509.Certificate) tls.Certificate {
		key := fleettest.NewKey(t)
		template.NotBefore, template.NotAfter, template.BasicConstraintsValid = made, parent.Leaf.NotAfter, true
		der, err := x509.CreateCertificate(rand.Reader, template, parent.Leaf, key.Public(), parent.PrivateKey)
		require.NoError(t, err)
		leaf, err := x509.ParseCertificate(der)
		require.NoError(t, err)
		return tls.Certificate{Certificate: append([][]byte{der}, parent.Certificate...), PrivateKey: key, Leaf: leaf}
	}
	rootKey, err := keyfile.Read(datadir.Dir(a.Dir).RootKey())
	require.NoError(t, err)
	chain, err := keyfile.ReadCertificates(datadir.Dir(a.Dir).Bundle())
	require.NoError(t, err)
	issuer := tls.Certificate{Leaf: chain[1], PrivateKey: rootKey}
	for _, name := range []string{"undone", "unrelated"} {
		issuer = issue(issuer, &x509.Certificate{Subject: pkix.Name{CommonName: name}, IsCA: true, KeyUsage: x509.KeyUsageCertSign})
		shown := issue(issuer, &x509.Certificate{Subject: pkix.Name{CommonName: "a frontend"}, URIs: []*url.URL{peerid.Member("frontend", name)}})
		conn, err := grpc.NewClient("passthrough:///"+a.GRPCAddress, grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{InsecureSkipVerify: true, Certificates: []tls.Certificate{shown}})))
		require.NoError(t, err)
		_, err = pb.NewFrontendServiceClient(conn).GetHost(t.Context(), &pb.GetHostRequest{Name: "web1"})
		require.Error(t, err)
		require.NoError(t, conn.Close())
	}
	status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
	require.NoError(t, err)
	require.Len(t, status.GetFrontends(), 1)
	require.Equal(t, "undone", status.GetFrontends()[0].GetName())
}

// An earlier release kept its holdover until an admin settled it, and handed nothing over.
func TestAStoredHoldoverIsHandedOverHoweverLongItsCRL(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	restore(t, a, takeBackup(t, a))
	f.awaitLog("handed over")
	f.stop()

	chain, err := keyfile.ReadCertificates(datadir.Dir(a.Dir).Bundle())
	require.NoError(t, err)
	keys, err := filepath.Glob(filepath.Join(datadir.Dir(a.Dir).SigningKeys(), ca.IssuerID(chain[0])+"*"))
	require.NoError(t, err)
	require.Len(t, keys, 1)
	key, err := keyfile.Read(keys[0])
	require.NoError(t, err)
	// The extension makes it longer than a message, as 60,000 entries would.
	list := &x509.RevocationList{Number: big.NewInt(1), ExtraExtensions: []pkix.Extension{{Id: asn1.ObjectIdentifier{2, 999}, Value: make([]byte, 5<<19)}}}
	for n := range int64(1500) {
		list.RevokedCertificateEntries = append(list.RevokedCertificateEntries, x509.RevocationListEntry{SerialNumber: big.NewInt(n + 1), RevocationTime: time.Now()})
	}
	der, err := x509.CreateRevocationList(rand.Reader, list, chain[0], key)
	require.NoError(t, err)
	stored, err := proto.Marshal(&pb.Holdover{LeftEpochIds: []string{""}, Crls: []*pb.CRL{{IssuerId: ca.IssuerID(chain[0]), Der: der}}})
	require.NoError(t, err)
	writeFile(t, f.holdoverPath(), string(stored))

	f.start()
	f.awaitSameCRLs()
	require.Greater(t, len(f.CRLs()[0].RevokedCertificateEntries), len(list.RevokedCertificateEntries))
	requireSoundStore(t, a)
}

func TestRestoringANewerBackupAfterAnOlderOneRevokesNothing(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	older := takeBackup(t, a)
	f.enrolMinion("m1", fleettest.SaltKey(t, 1))
	newer := takeBackup(t, a)
	restore(t, a, older)
	awaitLosses(t, a, 1)
	restore(t, a, newer)
	f.awaitKey("minions/m1", fleettest.SaltKey(t, 1))
	f.awaitEnforced()
	f.awaitFindings()
}

func TestAFrontendRewritesItsHoldoverOnlyAsItHalves(t *testing.T) {
	t.Parallel()
	const lost = 32
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	path := takeBackup(t, a)
	for n := range lost {
		a.Enrol(fmt.Sprint("web", n))
	}
	f.awaitReplica()
	restore(t, a, path)
	losses := awaitLosses(t, a, lost)
	f.awaitSameCRLs()
	written, sizes := 0, map[int]bool{}
	for _, loss := range losses {
		settle(t, a, false, loss)
		f.awaitReplica()
		if size := len(f.holdover().GetLosses()); !sizes[size] {
			written, sizes[size] = written+size, true
		}
	}
	require.Less(t, written, 6*lost)
	require.Empty(t, f.holdover().GetLosses())
}

func TestSettlingUndoesNothingDecidedSinceTheRestore(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	revoked, cleaned, replaced := a.Enrol("revoked"), a.Enrol("cleaned"), a.Enrol("replaced")
	rebuilt := a.Enrol("rebuilt")
	path := takeBackup(t, a)
	revoked = renew(t, a, revoked)
	lost := []tls.Certificate{revoked, renew(t, a, revoked), renew(t, a, cleaned), renew(t, a, replaced)}
	a.Enrol("brief")
	clean(t, a, "rebuilt", "brief")
	// A Puppet agent enrols again with the key that it has.
	require.Equal(t, http.StatusOK, a.Puppet().Submit("rebuilt", fleettest.CSR(t, "rebuilt", rebuilt.PrivateKey.(crypto.Signer))).Status)
	_, err := a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("rebuilt")})
	require.NoError(t, err)
	kept := []tls.Certificate{{Leaf: a.Puppet().Certificate("rebuilt")}, a.Enrol("brief")}
	lost = append(lost, rebuilt, a.Enrol("unknown"))
	f.awaitReplica()
	f.awaitSameCRLs()
	f.stop()
	restore(t, a, path)

	// One decision comes before the frontend has told of the lost certificates, and the others after.
	revoke(t, a, fleettest.Names("revoked"))
	f.start()
	losses := awaitLosses(t, a, 5)
	clean(t, a, "cleaned", "replaced", "unknown")
	require.True(t, a.Puppet().Lists(lost[2].Leaf))
	kept = append(kept, a.Enrol("replaced"))
	for _, loss := range losses {
		settle(t, a, false, loss)
	}
	for _, cert := range lost {
		require.True(t, a.Puppet().Lists(cert.Leaf), cert.Leaf.Subject.CommonName)
	}
	require.Empty(t, states(t, a, "cleaned"))
	for _, cert := range kept {
		name := cert.Leaf.Subject.CommonName
		require.False(t, a.Puppet().Lists(cert.Leaf), name)
		require.Equal(t, cert.Leaf.Raw, a.Puppet().Certificate(name).Raw, name)
	}
	requireSoundStore(t, a)
}

// publishIssuer takes the first step of a rotation, signing as the root's keeper would.
func publishIssuer(t *testing.T, a *fleettest.Authority) {
	t.Helper()
	service := pb.NewCAServiceClient(localAdmin(t, a))
	request, err := service.RequestCA(t.Context(), &pb.RequestCARequest{NewKey: true})
	require.NoError(t, err)
	csr, err := x509.ParseCertificateRequest(request.GetCsr())
	require.NoError(t, err)
	key, err := keyfile.Read(datadir.Dir(a.Dir).RootKey())
	require.NoError(t, err)
	chain, err := keyfile.ReadCertificates(datadir.Dir(a.Dir).Bundle())
	require.NoError(t, err)
	notBefore := slices.MaxFunc([]time.Time{chain[0].NotBefore.Add(time.Second), time.Now().Add(-ca.Backdate)}, time.Time.Compare)
	next, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		RawSubject: csr.RawSubject, ExtraExtensions: csr.Extensions, NotBefore: notBefore, NotAfter: chain[1].NotAfter,
	}, chain[1], csr.PublicKey, key)
	require.NoError(t, err)
	_, err = service.RotateCA(t.Context(), &pb.RotateCARequest{Step: pb.Step_STEP_PUBLISH, Signed: &pb.Signed{Certificates: [][]byte{next}}})
	require.NoError(t, err)
}

func TestARetirementThatARestoreUndidIsReported(t *testing.T) {
	a := fleettest.StartAuthority(t)
	rotate := func(step pb.Step) {
		_, err := pb.NewCAServiceClient(localAdmin(t, a)).RotateCA(t.Context(), &pb.RotateCARequest{Step: step, Force: true, NoRevoke: true})
		require.NoError(t, err)
	}
	publishIssuer(t, a)
	rotate(pb.Step_STEP_ACTIVATE)
	f := startFrontend(t, a, "fe1")
	path := takeBackup(t, a)
	rotate(pb.Step_STEP_RETIRE)
	eventually(t, "the frontend notes the retirement", func() bool {
		_, err := os.Stat(datadir.Dir(f.config.Dir).Retired())
		return err == nil
	})
	restore(t, a, path)
	admin := pb.NewAdminServiceClient(localAdmin(t, a))
	reported := func() bool {
		status, err := admin.Status(t.Context(), &pb.StatusRequest{})
		require.NoError(t, err)
		return tellsOf(status.GetFrontends()[0].GetReport(), "brought back the retired CA")
	}
	eventually(t, "the retirement is missed", reported)
	rotate(pb.Step_STEP_RETIRE)
	eventually(t, "it is made good", func() bool { return !reported() })
}

func TestCRLNumbersGrowAcrossARestoreWhoseClockIsFarBehind(t *testing.T) {
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	f.awaitReplica()
	path := takeBackup(t, a)
	a.Stop()
	// Past the leap that every restore makes, and short of the CA's end.
	for _, now := range []time.Time{time.Now().AddDate(12, 0, 0), time.Now()} {
		confirmed, err := authority.Open(t.Context(), authority.Options{Dir: a.Dir, Now: func() time.Time { return now }, TrustClock: now.Format(time.DateOnly)})
		require.NoError(t, err)
		require.NoError(t, confirmed.Close())
	}
	a.Start()
	f.awaitSameCRLs()
	served := f.CRLs()[0].Number

	restore(t, a, path)
	f.awaitSameCRLs()
	require.Positive(t, f.CRLs()[0].Number.Cmp(served))
}

// joinAgain follows the fix for a frontend that a restore made unknown.
func (f *frontend) joinAgain(stale ...string) {
	f.t.Helper()
	f.stop()
	for _, name := range append(stale, "frontend") {
		require.NoError(f.t, os.RemoveAll(filepath.Join(f.config.Dir, name)))
	}
	grant := &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: f.name, AltNames: []string{"127.0.0.1"}}
	writeFile(f.t, f.config.TokenFile, f.authority.Token(&pb.CreateTokenRequest{Grant: grant, Replace: true}).Reveal())
	f.start()
}

func TestAFrontendNewerThanTheBackupCountsUntilItJoinsAgain(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	host := a.Enrol("web1")
	a.Enrol("web2")
	path := takeBackup(t, a)
	f, off := startFrontend(t, a, "fe1"), startFrontend(t, a, "fe2")
	off.stop()
	unspent := a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "bob"}})
	revoke(t, a, fleettest.Names("web1"))
	f.awaitSameCRLs()
	restore(t, a, path)
	f.awaitLog("newer than the backup")
	require.Equal(t, http.StatusOK, f.Get("/status/v1/simple").Status)
	_, err := client.Join(t.Context(), t.TempDir(), pb.Role_ROLE_ADMIN, []string{a.GRPCAddress}, unspent)
	require.ErrorContains(t, err, "restored from a backup")

	// The authority does not forget it, although it calls no more.
	f.stop()
	a.Stop()
	a.Start()
	require.True(t, f.awaitStraggler(revoke(t, a, fleettest.Names("web2")), "newer than the backup").GetBlocked())
	require.Equal(t, "fe1", f.awaitFindings("fault restore-frontend").GetSubject())

	// The one that is off is known only from the other's memory.
	f.joinAgain()
	f.awaitSameCRLs()
	require.True(t, f.Lists(host.Leaf))
	eventually(t, "the other is missed", func() bool {
		report, _ := off.report()
		return tellsOf(report, "newer than the backup")
	})
	revoke(t, a, member(pb.Kind_KIND_FRONTEND, "fe2"))
	f.awaitFindings()
	requireSoundStore(t, a)
}

func TestARotationThatARestoreUndidIsNamedAndItsFixCures(t *testing.T) {
	t.Parallel()
	for _, retired := range []bool{false, true} {
		t.Run(fmt.Sprint("retired=", retired), func(t *testing.T) {
			t.Parallel()
			a := fleettest.StartAuthority(t)
			f := startFrontend(t, a, "fe1")
			rotate := func(step pb.Step) {
				_, err := pb.NewCAServiceClient(localAdmin(t, a)).RotateCA(t.Context(), &pb.RotateCARequest{Step: step, Force: true, NoRevoke: true})
				require.NoError(t, err)
			}
			host := a.Enrol("web1")
			path := takeBackup(t, a)
			revoke(t, a, fleettest.Names("web1"))
			f.awaitSameCRLs()
			// The new CA is dated a second after the first, and must be older than the restore.
			first, err := keyfile.ReadCertificates(datadir.Dir(a.Dir).Bundle())
			require.NoError(t, err)
			eventually(t, "a second has passed", func() bool { return time.Since(first[0].NotBefore) > ca.Backdate+time.Second })
			publishIssuer(t, a)
			rotate(pb.Step_STEP_ACTIVATE)
			f.awaitLog("renewed this frontend's certificate")
			var stale []string
			if retired {
				rotate(pb.Step_STEP_RETIRE)
				eventually(t, "the frontend notes the retirement", func() bool { return exists(datadir.Dir(f.config.Dir).Retired()) })
				stale = []string{"retired.pem"}
			}
			restore(t, a, path)
			if retired {
				f.awaitLog("remove " + filepath.Join(f.config.Dir, "frontend") + " and " + datadir.Dir(f.config.Dir).Retired() + ", and join again")
			} else {
				f.awaitLog("whose rotation was undone")
				require.Contains(t, f.awaitFindings("fault restore-frontend").GetCause(), "rotation the restore undid")
			}
			require.Equal(t, http.StatusOK, f.Get("/status/v1/simple").Status)

			f.joinAgain(stale...)
			f.awaitFinding("restore-rotation", pb.Level_LEVEL_FAULT, "repeat the rotation")
			eventually(t, "the revocation under the old CA is reapplied", func() bool { return a.Puppet().Lists(host.Leaf) })
			publishIssuer(t, a)
			rotate(pb.Step_STEP_ACTIVATE)
			if retired {
				eventually(t, "the frontend has left the old CA", func() bool { return f.log.count("renewed this frontend's certificate") >= 2 })
				f.awaitFinding("restore-rotation", pb.Level_LEVEL_FAULT, "ca rotate retire")
				rotate(pb.Step_STEP_RETIRE)
				// That gives the test an admin of the new CA.
				a.Stop()
				a.Start()
			}
			f.awaitEnforced()
			f.awaitFindings()
		})
	}
}

func TestALostKeyThatIsRevokedAsCompromisedStaysOut(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"reported before", "reported after"} {
		t.Run(mode, func(t *testing.T) {
			a := fleettest.StartAuthority(t)
			f := startFrontend(t, a, "fe1")
			path := takeBackup(t, a)
			f.enrolMinion("m1", fleettest.SaltKey(t, 0))
			f.enrolMinion("spare", fleettest.SaltKey(t, 1))
			f.awaitReplica()
			f.stop()
			restore(t, a, path)
			if mode == "reported before" {
				f.start()
				awaitLosses(t, a, 2)
			}
			_, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("m1"), Reason: 1})
			require.NoError(t, err)
			if mode == "reported after" {
				f.start()
				awaitLosses(t, a, 1)
			}
			require.Contains(t, states(t, a, "m1"), pb.State_STATE_REJECTED)
			conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe2"})
			_, err = pb.NewFrontendServiceClient(conn).Offer(t.Context(), &pb.OfferRequest{Keys: []*pb.OfferedKey{{Id: []byte("other"), Text: []byte(fleettest.SaltKey(t, 0))}}})
			require.NoError(t, err)
			reply, err := a.Admin.Accept(t.Context(), &pb.AcceptRequest{Selection: fleettest.Names("other")})
			require.NoError(t, err)
			require.Contains(t, reply.GetDecision().GetOutcomes()[0].GetMessage(), "compromised")
		})
	}
}

func TestWhatWasRevokedAsCompromisedAfterTheBackupStaysOut(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	f.enrolMinion("m1", fleettest.SaltKey(t, 0))
	path := takeBackup(t, a)
	host := a.Enrol("web1")
	_, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("m1", "web1"), Reason: 1})
	require.NoError(t, err)
	f.awaitReplica()
	f.stop()
	restore(t, a, path)
	f.start()
	settle(t, a, false, awaitLosses(t, a, 1)...)

	f.knock("m2", fleettest.SaltKey(t, 0))
	a.Puppet().Submit("web2", fleettest.CSR(t, "web2", host.PrivateKey.(crypto.Signer)))
	for _, name := range []string{"m2", "web2"} {
		require.EventuallyWithT(t, func(c *assert.CollectT) {
			shown, err := a.Admin.Show(t.Context(), &pb.ShowRequest{Name: name})
			require.NoError(c, err)
			require.NotEmpty(c, shown.GetEntries())
			assert.Contains(c, shown.GetEntries()[0].GetNote(), "compromised")
		}, time.Minute, 20*time.Millisecond)
	}
}
