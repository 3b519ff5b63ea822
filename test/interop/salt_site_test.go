//go:build interop && linux

package interop

import (
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

// site is a master whose key the authority has signed, and its frontend.
type site struct {
	*master
	frontend *server
}

// configureSigningMaster leaves a master as its package does: with its
// directories, and without a key. Its pillar "origin" is its id.
func configureSigningMaster(t *testing.T, id, host string, port int, more settings) *master {
	t.Helper()
	pillar := shortTempDir(t)
	require.NoError(t, os.Chmod(pillar, 0o755))
	for name, text := range map[string]string{"top.sls": "base: {'*': [origin]}", "origin.sls": "origin: " + id} {
		require.NoError(t, os.Chmod(writeFile(t, pillar, name, text), 0o644))
	}
	m := configureMaster(t, id, host, port, settings{
		"master_sign_pubkey": true, "master_use_pubkey_signature": true,
		"pillar_roots": settings{"base": []string{pillar}},
	}, more)
	require.NoError(t, os.Mkdir(m.pki(), 0o700))
	require.NoError(t, os.Mkdir(filepath.Join(m.dir, "cache"), 0o755))
	return m
}

// unprivileged returns nobody, or the tests' own user if that is not root.
func unprivileged(t *testing.T) *user.User {
	t.Helper()
	account, err := user.Current()
	if os.Geteuid() == 0 {
		account, err = user.Lookup("nobody")
	}
	require.NoError(t, err)
	return account
}

func giveTo(t *testing.T, account *user.User, dir string) {
	t.Helper()
	uid, err := strconv.Atoi(account.Uid)
	require.NoError(t, err)
	require.NoError(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return os.Lchown(path, uid, -1)
	}))
}

// startSite starts the frontend first, since a master without its signature exits.
func (f *fleet) startSite(t *testing.T, m *master, flags ...string) site {
	t.Helper()
	dir, name := t.TempDir(), m.id+".example.test"
	token := f.cli(t, "token", "create", "--role", "frontend", "--name", name, "--alt-name", "localhost", "--salt-master").ok(t)
	frontend := &server{
		name: name, dir: filepath.Join(dir, "frontend"), port: freePort(t), bundle: f.authority.bundle,
		args: append([]string{"frontend", "--authority", f.grpc, "--token-file", writeFile(t, dir, "token", token)}, flags...),
	}
	frontend.start(t)
	require.FileExists(t, m.pki("master_pubkey_signature"), "the frontend says that it is ready")
	m.start(t)
	return site{m, frontend}
}

// startMinion starts a minion that trusts whichever master the authority has
// signed. It outlives a refusal, and so could still run a job after one.
func (s site) startMinion(t *testing.T, id string, more settings) saltDaemon {
	t.Helper()
	minion := configureSalt(t, "minion", id, s.minionSettings(), settings{"verify_master_pubkey_sign": true, "rejected_retry": true}, more)
	writeFile(t, minion.pki(), "master_sign.pub", readFile(t, s.pki("master_sign.pub")))
	minion.start(t)
	return minion
}

func (s site) awaitAnswer(t *testing.T, minion saltDaemon) {
	t.Helper()
	waitFor(t, minion.id+" to answer "+s.id, func() bool { return s.ping(t, minion.id) }, minion.daemon, s.daemon)
}

// broadcast sends '*' a job that leaves a file named after each minion that runs
// it, and returns the directory of those files.
func (s site) broadcast(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	run(t, "salt", "-c", s.dir, "--async", "*", "cmd.run", "touch {{ grains.id }}", "template=jinja", "cwd="+dir).ok(t)
	return dir
}
