//go:build unix

package proxy_test

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"errors"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func (f *frontend) saltMaster() *pb.SaltMasterStatus {
	report, _ := f.report()
	return report.GetSaltMaster()
}

// restartMaster leaves time for the clock of the file system, which is coarse.
func (f *frontend) restartMaster() {
	f.master.Stop()
	time.Sleep(20 * time.Millisecond)
	f.master.Start()
}

func (f *frontend) restart() {
	f.t.Helper()
	f.stop()
	if f.config.SaltConfig != "" {
		defer func(pki, cache string) { f.config.SaltPKIDir, f.config.SaltCacheDir = pki, cache }(f.config.SaltPKIDir, f.config.SaltCacheDir)
		f.config.SaltPKIDir, f.config.SaltCacheDir = "", ""
	}
	f.start()
}

func TestAMasterThatIsDownIsAFaultButTheFrontendIsReady(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	f.enrolMinion("web1", fleettest.SaltKey(t, 1))
	f.awaitFindings()
	assert.True(t, f.saltMaster().GetAlive())

	f.master.Stop()
	assert.Contains(t, f.awaitFindings("fault salt-master-down").GetFix(), "start salt-master")
	eventually(t, "the master counts as down", func() bool { return !f.saltMaster().GetAlive() })
	f.awaitStatus("/status/v1/simple", 200)
	revoke(t, a, fleettest.Names("web1"))
	f.awaitFindings("fault salt-master-down", "fault not-in-force")

	f.master.Start()
	f.awaitFindings("fault not-in-force")
	f.awaitEnforced()
	f.awaitFindings()
	assert.NotNil(t, f.saltMaster().GetLastRotation())
}

func TestAMasterThatHangsIsAFault(t *testing.T) {
	t.Parallel()
	f := startFrontend(t, fleettest.StartAuthority(t), "fe1")
	resume := f.master.Hang()
	assert.Equal(t, "restart salt-master", f.awaitFindings("fault salt-master-hung").GetFix())
	resume()
	f.restartMaster()
	f.awaitFindings()
}

func TestABusThatIsNotSaltsIsUnknown(t *testing.T) {
	t.Parallel()
	f := newFrontend(t, fleettest.StartAuthority(t), "fe1")
	other := fleettest.StartSaltMaster(t, "")
	other.Stop()
	port, err := net.Listen("unix", filepath.Join(other.SockDir, "master_event_pub.ipc"))
	require.NoError(t, err)
	defer port.Close()
	go func() {
		for conn, err := port.Accept(); err == nil; conn, err = port.Accept() {
			_, _ = conn.Write([]byte("220 ready\r\n"))
			_ = conn.Close()
		}
	}()
	own := f.master
	f.master = other
	f.start()
	assert.Contains(t, f.awaitFindings("unknown salt-bus").GetFix(), "--salt-sock-dir")
	f.master = own
	f.restart()
	f.awaitFindings()
}

func TestAConfigThatChangesUnderTheFrontend(t *testing.T) {
	t.Parallel()
	for setting, want := range map[string]string{
		"pki_dir: other":    "fault salt-config-changed, fault not-in-force",
		"id: other":         "fault salt-config-changed, fault not-in-force",
		"open_mode: true":   "fault salt-keys-ignored, fault not-in-force",
		"a: [":              "fault not-in-force, unknown salt-config-unread",
		"auto_accept: true": "fault salt-admits-alone",
		"key_cache: sched":  "warning salt-setting",
	} {
		t.Run(setting, func(t *testing.T) {
			t.Parallel()
			f, root := newFrontend(t, fleettest.StartAuthority(t), "fe1"), t.TempDir()
			f.startConfigured(root, "id: salt7")
			f.awaitFindings()
			added := filepath.Join(root, "master.d", "added.conf")
			writeFile(t, added, setting)
			f.restartMaster()
			f.awaitFindings(strings.Split(want, ", ")...)

			if strings.Contains(want, "salt-config-changed") {
				f.restart()
				f.restartMaster()
			} else {
				require.NoError(t, os.Remove(added))
				f.restartMaster()
			}
			f.awaitFindings()
		})
	}
}

func TestAMasterThatStartedWithAnotherConfigEnforcesNothingUntilItRestarts(t *testing.T) {
	t.Parallel()
	f, root := newFrontend(t, fleettest.StartAuthority(t), "fe1"), t.TempDir()
	socket, long := filepath.Join(f.master.SockDir, "master_event_pub.ipc"), time.Now().Add(-time.Hour)
	require.NoError(t, os.Chtimes(socket, long, long))
	f.startConfigured(root, "id: salt7")
	f.awaitFindings("fault not-in-force", "unknown salt-config-newer")
	f.restartMaster()
	f.awaitFindings()

	edit := func(text string) {
		f.stop()
		added, later := filepath.Join(root, "master.d", "added.conf"), time.Now().Add(time.Hour)
		writeFile(t, added, text)
		require.NoError(t, os.Chtimes(added, later, later))
		f.restart()
	}
	edit("timeout: 10")
	f.awaitFindings()
	edit("pki_dir: other")
	f.awaitFindings("fault not-in-force", "unknown salt-config-newer")
}

func TestAMasterGivenByItsPKIDirGetsTheSameChecks(t *testing.T) {
	t.Parallel()
	f := newFrontend(t, fleettest.StartAuthority(t), "fe1")
	for _, setting := range []string{"auto_accept", "open_mode"} {
		writeFile(t, f.pki("../master.d/added.conf"), setting+": true")
		require.ErrorContains(t, f.try(), "added.conf:1: "+setting)
	}
	writeFile(t, f.pki("../master.d/added.conf"), "key_cache: sched")
	f.start()
	f.awaitFindings("warning salt-setting")
}

func TestAnIDThatContradictsTheConfigIsAFault(t *testing.T) {
	t.Parallel()
	f := newFrontend(t, fleettest.StartAuthority(t), "fe1")
	f.startConfigured(t.TempDir(), "id: salt7")
	f.config.SaltMasterID = "other"
	f.restart()
	assert.Contains(t, f.awaitFindings("fault salt-master-id").GetFix(), "leave out --salt-master-id")
	f.config.SaltMasterID = ""
	f.restart()
	f.awaitFindings()
}

func TestAMasterCountsAsSigningOnlyOnceItHasReadItsSignature(t *testing.T) {
	t.Parallel()
	f, root := newSigningFrontend(t, fleettest.StartAuthority(t)), t.TempDir()
	require.NoError(t, os.Remove(f.pki("../master")))
	f.start()
	assert.Contains(t, f.awaitFindings("unknown salt-config-unknown").GetFix(), "--salt-config")
	assert.Nil(t, f.saltMaster().Signing)

	f.stop()
	require.NoError(t, os.Rename(f.config.SaltPKIDir, filepath.Join(root, "pki")))
	f.startConfigured(root, "id: salt7")
	f.restartMaster()
	assert.Contains(t, f.awaitFindings("fault salt-not-signing").GetFix(), "master_use_pubkey_signature")
	assert.Equal(t, readFile(t, f.pki(signatureFile)), readFile(t, f.pki("salt7_pubkey_signature")), "3008 looks for that one")

	signing := filepath.Join(root, "master.d", "signing.conf")
	writeFile(t, signing, "master_sign_pubkey: true")
	f.restartMaster()
	f.awaitProblem("makes a new one")
	writeFile(t, signing, "master_sign_pubkey: true\nmaster_use_pubkey_signature: true")
	f.restartMaster()
	f.awaitFindings()
	eventually(t, "the master counts as signing", func() bool { return f.saltMaster().GetSigning() })

	time.Sleep(20 * time.Millisecond)
	writeFile(t, signing, "master_sign_pubkey: yes\nmaster_use_pubkey_signature: yes")
	assert.Equal(t, "restart salt-master", f.awaitFindings("unknown salt-signing").GetFix())
	require.NoError(t, os.Remove(f.pki(signatureFile)))
	assert.Equal(t, "restart salt-master", f.awaitFindings("fault salt-restart-due").GetFix())
	assert.False(t, f.saltMaster().GetSigning())
	f.restartMaster()
	f.awaitFindings()

	writeFile(t, f.pki("master_sign.pem"), "a key")
	assert.Contains(t, f.awaitFindings("fault salt-signing-key-exposed").GetFix(), "remove it")
	require.NoError(t, os.Remove(f.pki("master_sign.pem")))
	f.awaitFindings()
}

func TestAMasterThatNeedsASignatureIsAFaultWithoutTheGrant(t *testing.T) {
	t.Parallel()
	a, root := fleettest.StartAuthority(t), t.TempDir()
	const config = "master_sign_pubkey: yes\nmaster_use_pubkey_signature: yes"
	f := newFrontend(t, a, "fe1")
	f.startConfigured(root, config)
	assert.Contains(t, f.awaitFindings("fault salt-signature-missing").GetFix(), "fleetpki master sign fe1")
	assert.NoFileExists(t, f.pki("master.pem"))

	f.stop()
	token, err := a.Admin.CreateToken(t.Context(), &pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1", SaltMaster: true}, Replace: true})
	require.NoError(t, err)
	f.config.Dir = t.TempDir()
	writeFile(t, f.config.TokenFile, token.GetToken())
	f.restart()
	f.restartMaster()
	f.awaitFindings()
}

func TestAKeyThatTheAuthorityCannotTakeIsNoDrift(t *testing.T) {
	t.Parallel()
	f := newFrontend(t, fleettest.StartAuthority(t), "fe1")
	short, err := keystore.PublicText(shortKey(t))
	require.NoError(t, err)
	writeFile(t, f.pki("minions/old1"), short)
	f.start()
	f.awaitGone("minions/old1")
	f.awaitDropfile()
	f.master.Maintain()
	assert.Regexp(t, `"old1".*1024`, f.awaitFindings("fault salt-key-unusable").GetCause())

	f.enrolMinion("old1", fleettest.SaltKey(t, 1))
	f.awaitFindings()
}

func shortKey(t *testing.T) *rsa.PublicKey {
	key, err := rsa.GenerateKey(rand.Reader, 1024)
	require.NoError(t, err)
	return &key.PublicKey
}

func TestWhatIsInTheWayOfTheMirrorIsAFaultUntilItGoes(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	f.enrolMinion("web1", fleettest.SaltKey(t, 1))
	// No link is followed out of the cachedir, and no file can replace a directory.
	link := filepath.Join(f.config.SaltCacheDir, "grains")
	require.NoError(t, os.Symlink(t.TempDir(), link))
	writeFile(t, filepath.Join(f.dropfile(), "file"), "")
	revoke(t, a, fleettest.Names("web1"))
	f.awaitFindings("fault salt-cache", "fault salt-cutoff", "fault not-in-force")

	require.NoError(t, errors.Join(os.Remove(link), os.RemoveAll(f.dropfile())))
	f.awaitEnforced()
	f.awaitFindings()
}

func TestWhatIsDoneToThePKIDirIsAFaultUntilItIsUndone(t *testing.T) {
	fleettest.Slow(t)
	t.Parallel()
	f := startFrontend(t, fleettest.StartAuthority(t), "fe1")
	f.enrolMinion("web1", fleettest.SaltKey(t, 1))
	require.NoError(t, os.Remove(f.pki("minions/web1")))
	assert.Contains(t, f.awaitFindings("fault salt-drift").GetFix(), "until the frontend restarts")
	limited, _ := f.authority.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "alice", Patterns: []string{"db*"}})
	status, err := pb.NewAdminServiceClient(limited).Status(t.Context(), &pb.StatusRequest{})
	require.NoError(t, err)
	assert.Contains(t, status.String(), "salt-drift")
	assert.NotContains(t, status.String(), "web1")
	f.restart()
	f.awaitFindings()

	writeFile(t, f.pki("master.pub"), "no key")
	f.awaitFindings("fault salt-master-key")
	writeFile(t, f.pki("master.pub"), fleettest.SaltKey(t, 2))
	f.awaitFindings()

	// With a file in its place, nothing can be set aside.
	writeFile(t, f.pki("fleetpki-set-aside"), "")
	writeFile(t, f.pki("minions_autosign/web2"), "")
	assert.Equal(t, "empty that directory", f.awaitFindings("fault salt-permits").GetFix())
	require.NoError(t, os.Remove(f.pki("minions_autosign/web2")))
	f.awaitFindings()

	require.NoError(t, os.Remove(f.pki("minions_denied")))
	writeFile(t, f.pki("minions_denied"), "")
	assert.Contains(t, f.awaitFindings("fault salt-offers").GetFix(), "remove any file that is in the way")
	require.NoError(t, os.Remove(f.pki("minions_denied")))
	f.awaitFindings()
}

func TestTheInstalledSaltIsAskedForItsVersion(t *testing.T) {
	bin := t.TempDir()
	t.Setenv("PATH", bin+string(os.PathListSeparator)+os.Getenv("PATH"))
	install := func(version string) {
		require.NoError(t, os.WriteFile(filepath.Join(bin, "salt-master"), []byte("#!/bin/sh\necho 'salt-master "+version+"'\n"), 0o755))
	}
	install("3004.2")
	f := newFrontend(t, fleettest.StartAuthority(t), "fe1")
	writeFile(t, f.pki("salt2.pub"), fleettest.SaltKey(t, 1))
	require.NoError(t, os.Symlink(f.pki("salt2.pub"), f.pki("master.pub")))
	f.start()
	assert.Contains(t, f.awaitFindings("warning salt-version").GetCause(), "3004.2")

	install("3008.0 (Argon)")
	f.restartMaster()
	assert.Contains(t, f.awaitFindings("fault salt-master-id").GetFix(), "--salt-master-id")
	assert.Equal(t, "3008.0", f.saltMaster().GetVersion())
	f.config.SaltMasterID = "salt2_master"
	f.restart()
	eventually(t, "the version is known", func() bool { return f.saltMaster().GetVersion() != "" })
	f.awaitFindings()
}

// startConfigured starts on a master's config, whose directories are under root.
// With that transport, the frontend dials no port of this machine.
func (f *frontend) startConfigured(root, text string) {
	f.t.Helper()
	f.config.SaltConfig = filepath.Join(root, "master")
	f.config.SaltPKIDir, f.config.SaltCacheDir, f.config.SaltMasterID = "", "", ""
	writeFile(f.t, f.config.SaltConfig, "root_dir: "+root+"\ntransport: tcp\npki_dir: pki\ncachedir: cache\n"+text)
	f.start()
	f.config.SaltPKIDir, f.config.SaltCacheDir = filepath.Join(root, "pki"), filepath.Join(root, "cache")
}

func TestAMastersConfigGivesPathsIDAndUser(t *testing.T) {
	t.Parallel()
	account, err := user.Current()
	if os.Geteuid() == 0 {
		account, err = user.Lookup("nobody")
	}
	require.NoError(t, err)
	a, root := fleettest.StartAuthority(t), t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(root, "pki"), 0o700))
	f := newSigningFrontend(t, a)
	f.startConfigured(root, "id: salt7\nmaster_pubkey_signature: sig\nkey_cache: sched\nuser: "+account.Username)
	f.requireSigned("sig", crypto.SHA1)
	assert.Equal(t, 1, f.log.count("key_cache"))
	assert.Equal(t, 1, f.log.count("set master_sign_pubkey"))

	f.enrolMinion("web1", fleettest.SaltKey(t, 1))
	revoke(t, a, fleettest.Names("web1"))
	f.awaitDropfile()
	assert.Equal(t, "salt7", readFile(t, f.dropfile()))
	for _, path := range []string{f.dropfile(), f.pki("master.pem"), f.pki("sig"), f.pki("minions_rejected/web1")} {
		owner, err := durable.OwnerOf(path)
		require.NoError(t, err)
		assert.Equal(t, account.Uid, strconv.Itoa(owner.UID), path)
	}
}

func TestAnAutosignPermitIsSetAsideAndReported(t *testing.T) {
	t.Parallel()
	f := newFrontend(t, fleettest.StartAuthority(t), "fe1")
	writeFile(t, f.pki("minions_autosign/early"), "")
	f.start()
	assert.NoFileExists(t, f.pki("minions_autosign/early"))
	writeFile(t, f.pki("minions_autosign/web1"), "")
	f.awaitProblem(`"web1" had a permit`)
	assert.NoFileExists(t, f.pki("minions_autosign/web1"))
	assert.Len(t, f.setAside("web1"), 1)
}

func TestAFirstStartTakesAKeyThatTheAuthorityHasNotAccepted(t *testing.T) {
	t.Parallel()
	a, key := fleettest.StartAuthority(t), fleettest.SaltKey(t, 1)
	startFrontend(t, a, "fe1").knock("web1", key)
	f := newFrontend(t, a, "fe2")
	writeFile(t, f.pki("minions/web1"), key)
	f.start()
	f.awaitGone("minions/web1")
	assert.Equal(t, []string{key}, f.setAside("web1"))
}
