//go:build unix

package proxy_test

import (
	"crypto"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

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
