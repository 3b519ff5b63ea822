package proxy_test

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/backup"
	"github.com/fleetpki/fleetpki/internal/client"
	"github.com/fleetpki/fleetpki/internal/custody"
	"github.com/fleetpki/fleetpki/internal/datadir"
	"github.com/fleetpki/fleetpki/internal/fleettest"
	"github.com/fleetpki/fleetpki/internal/keyfile"
)

func localAdmin(t *testing.T, a *fleettest.Authority) *client.Client {
	t.Helper()
	conn, err := client.Open(a.Dir, pb.Role_ROLE_ADMIN, nil)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	_, err = conn.RenewIfDue(t.Context(), time.Now())
	require.NoError(t, err)
	return conn
}

func backupService(t *testing.T, a *fleettest.Authority) pb.BackupServiceClient {
	t.Helper()
	return pb.NewBackupServiceClient(localAdmin(t, a))
}

func takeBackup(t *testing.T, a *fleettest.Authority) string {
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
func restore(t *testing.T, a *fleettest.Authority, path string) (old string) {
	t.Helper()
	a.Stop()
	old = filepath.Join(t.TempDir(), "old")
	require.NoError(t, os.Rename(a.Dir, old))
	_, err := authority.Restore(t.Context(), authority.RestoreOptions{File: path, Dir: a.Dir, Passphrase: func() (string, error) { return "secret", nil }})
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

func settle(t *testing.T, a *fleettest.Authority, letStand bool, losses ...*pb.ReportedLoss) {
	t.Helper()
	request := &pb.SettleRequest{LetStand: letStand}
	for _, loss := range losses {
		request.Ids = append(request.Ids, loss.GetId())
	}
	reply, err := backupService(t, a).Settle(t.Context(), request)
	require.NoError(t, err)
	require.Empty(t, reply.GetRefusals())
}

func (f *frontend) admits(cert tls.Certificate) bool {
	return f.authority.Puppet(cert).At(f.address).Get("certificate/ca").Status == http.StatusOK
}

func (f *frontend) awaitSameCRLs() {
	f.t.Helper()
	const path = "certificate_revocation_list/ca"
	eventually(f.t, "the frontend serves the authority's CRLs", func() bool { return f.Get(path).Body == f.authority.Puppet().Get(path).Body })
}

func TestARestoreUndoesNoRevocation(t *testing.T) {
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	stolen := a.Enrol("stolen")
	_, adminDir := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "leaver"})
	leaver := fleettest.Credentials(t, adminDir, pb.Role_ROLE_ADMIN)
	for n, id := range []string{"revoked", "cleaned", "replaced", "kept"} {
		f.enrolMinion(id, fleettest.SaltKey(t, n))
	}
	path := takeBackup(t, a)

	brief, late := a.Enrol("brief"), a.Enrol("late")
	revoke(t, a, fleettest.Names("stolen", "brief", "revoked"))
	revoke(t, a, &pb.Selection{Targets: []*pb.Target{{Name: "leaver", Kind: pb.Kind_KIND_ADMIN}}})
	clean(t, a, "cleaned", "replaced")
	f.awaitEnforced()
	f.enrolMinion("replaced", fleettest.SaltKey(t, 9))
	f.awaitSameCRLs()
	served := f.CRLs()[0]

	restore(t, a, path)
	require.Positive(t, a.Puppet().CRLs()[0].Number.Cmp(served.Number))
	require.False(t, a.Puppet().Lists(stolen.Leaf))
	// The second round is after a restart, and the third after the same backup was restored again.
	for round := range 3 {
		losses := awaitLosses(t, a, 8)
		f.awaitEnforced()
		require.False(t, f.admits(stolen) || f.admits(brief) || f.admits(leaver))
		require.True(t, f.admits(late))
		require.Equal(t, served.Raw, f.CRLs()[0].Raw)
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
		require.Zero(t, status.GetFrontends()[0].GetReport().GetCrlGeneration(), "--wait must not count a CRL that is held back")
		switch round {
		case 0:
			f.stop()
			f.start()
		case 1:
			restore(t, a, path)
		}
	}

	revoke(t, a, fleettest.Names("stolen", "revoked"))
	settle(t, a, false, awaitLosses(t, a, 6)...)
	awaitLosses(t, a, 0)
	f.awaitSameCRLs()
	require.True(t, f.Lists(stolen.Leaf) && f.Lists(brief.Leaf) && f.Lists(leaver.Leaf))
	f.awaitKey("minions/replaced", fleettest.SaltKey(t, 9))
	require.Empty(t, states(t, a, "cleaned"))
	require.Equal(t, late.Leaf.Raw, f.Certificate("late").Raw)
	revoke(t, a, fleettest.Names("late"))
	require.True(t, a.Puppet().Lists(late.Leaf))

	a.Stop()
	verdict, err := authority.VerifyStopped(t.Context(), a.Dir, nil)
	require.NoError(t, err)
	require.Empty(t, verdict.GetFault())
}

func TestALostRevocationIsLiftedOnlyByAnAdmin(t *testing.T) {
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	host := a.Enrol("web1")
	f.enrolMinion("web1", fleettest.SaltKey(t, 1))
	path := takeBackup(t, a)
	revoke(t, a, fleettest.Names("web1"))
	f.awaitSameCRLs()
	old := restore(t, a, path)
	losses := awaitLosses(t, a, 2)

	require.Equal(t, http.StatusOK, a.Puppet(host).Do(http.MethodPost, "certificate_renewal", nil).Status)
	renewed := tls.Certificate{Certificate: [][]byte{a.Puppet().Certificate("web1").Raw}, PrivateKey: host.PrivateKey}
	f.awaitReplica()
	require.False(t, f.admits(renewed))

	settle(t, a, true, losses...)
	f.awaitSameCRLs()
	f.awaitKey("minions/web1", fleettest.SaltKey(t, 1))
	require.True(t, f.admits(host))

	// The history that was left is not followed again, even with a server certificate that the restore has not revoked.
	a.Stop()
	require.NoError(t, os.RemoveAll(a.Dir))
	require.NoError(t, os.RemoveAll(filepath.Join(old, "tls")))
	require.NoError(t, os.Rename(old, a.Dir))
	a.Start()
	f.awaitLog("history is not the one this frontend followed")
	require.True(t, f.admits(host))
}

func TestSettlingUndoesNothingDecidedSinceTheRestore(t *testing.T) {
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	renew := func(host tls.Certificate) tls.Certificate {
		require.Equal(t, http.StatusOK, a.Puppet(host).Do(http.MethodPost, "certificate_renewal", nil).Status)
		leaf := a.Puppet().Certificate(host.Leaf.Subject.CommonName)
		return tls.Certificate{Certificate: [][]byte{leaf.Raw}, PrivateKey: host.PrivateKey, Leaf: leaf}
	}
	revoked, cleaned, replaced := a.Enrol("revoked"), a.Enrol("cleaned"), a.Enrol("replaced")
	a.Enrol("rebuilt")
	path := takeBackup(t, a)
	revoked = renew(revoked)
	lost := []tls.Certificate{revoked, renew(revoked), renew(cleaned), renew(replaced)}
	a.Enrol("brief")
	clean(t, a, "rebuilt", "brief")
	kept := []tls.Certificate{a.Enrol("rebuilt"), a.Enrol("brief")}
	f.awaitReplica()
	restore(t, a, path)
	losses := awaitLosses(t, a, 8)

	revoke(t, a, fleettest.Names("revoked"))
	clean(t, a, "cleaned", "replaced")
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
	a.Stop()
	verdict, err := authority.VerifyStopped(t.Context(), a.Dir, nil)
	require.NoError(t, err)
	require.Empty(t, verdict.GetFault())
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
	next, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		RawSubject: csr.RawSubject, ExtraExtensions: csr.Extensions, NotBefore: chain[0].NotBefore.Add(time.Second), NotAfter: chain[1].NotAfter,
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
	ahead, err := authority.Open(t.Context(), authority.Options{Dir: a.Dir, Now: func() time.Time { return time.Now().AddDate(12, 0, 0) }})
	require.NoError(t, err)
	require.NoError(t, ahead.Close())
	// The certificate that it made for its admin is not valid yet.
	require.NoError(t, os.Remove(datadir.Dir(a.Dir).Certificate(pb.Role_ROLE_ADMIN)))
	a.Start()
	f.awaitSameCRLs()
	served := f.CRLs()[0].Number

	restore(t, a, path)
	f.awaitSameCRLs()
	require.Positive(t, f.CRLs()[0].Number.Cmp(served))
}

func TestAFrontendNewerThanTheBackupSaysHowToJoinAgain(t *testing.T) {
	a := fleettest.StartAuthority(t)
	host := a.Enrol("web1")
	path := takeBackup(t, a)
	f := startFrontend(t, a, "fe1")
	revoke(t, a, fleettest.Names("web1"))
	f.awaitSameCRLs()
	restore(t, a, path)
	f.awaitLog("newer than the backup")
	require.Equal(t, http.StatusOK, f.Get("/status/v1/simple").Status)

	f.stop()
	require.NoError(t, os.RemoveAll(filepath.Join(f.config.Dir, "frontend")))
	f.config.TokenFile = a.TokenFile(pb.Role_ROLE_FRONTEND, "fe1", "127.0.0.1")
	f.start()
	require.Equal(t, "web1", awaitLosses(t, a, 1)[0].GetName())
	require.False(t, f.admits(host))
}
