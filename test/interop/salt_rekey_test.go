//go:build interop && linux

package interop

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// rekeying is a master that is not root, with two minions that are never restarted once they verify signatures.
// Unlike the usual one, the strict one checks the signature at every sign-in.
type rekeying struct {
	*fleet
	site
	usual, strict saltDaemon
}

// The steps share their master, which is slow to start, and each builds on the last.
func TestMinionsFollowAMasterThroughItsKeys(t *testing.T) {
	need(t, "salt")
	t.Parallel()
	r := &rekeying{fleet: startFleet(t)}
	for _, step := range []func(*testing.T){r.turnSigningOn, r.rekey, r.rotate} {
		if step(t); t.Failed() {
			return
		}
	}
}

func (r *rekeying) turnSigningOn(t *testing.T) {
	account := unprivileged(t)
	r.master = configureMaster(t, "salt1", "127.0.0.1", freePort(t), settings{"publish_port": freePort(t), "user": account.Username})
	writeFile(t, r.dir, "master.d/states.conf", "file_roots: {base: ["+filepath.Join(r.dir, "states")+"]}")
	writeFile(t, r.dir, "states/master_sign.sls", "")
	giveTo(t, account, r.dir)
	r.start(t)
	r.frontend = r.addFrontend(t, "salt1.example.test", "--salt-config", filepath.Join(r.dir, "master"))
	r.awaitMaster(t, `"signing":false`)

	refused := r.cli(t, "master", "rekey", r.frontend.name)
	assert.Contains(t, refused.stderr, "would lock its minions out")
	r.cli(t, "master", "sign", r.frontend.name).ok(t)
	assert.Contains(t, r.cli(t, "master", "rekey").stderr, "does not send the signature")
	writeFile(t, r.dir, "master.d/sign.conf", "master_sign_pubkey: True\nmaster_use_pubkey_signature: True\n")
	giveTo(t, account, filepath.Join(r.dir, "master.d"))
	r.restart(t)

	r.usual, r.strict = r.startMinion(t, "usual", nil), r.startMinion(t, "strict", settings{"always_verify_signature": true})
	r.awaitPending(t, 2, r.usual.daemon, r.strict.daemon)
	r.cli(t, "accept", "--all").ok(t)
	r.awaitBoth(t)
}

func (r *rekeying) awaitMaster(t *testing.T, text string) {
	t.Helper()
	waitFor(t, "status to say "+text, func() bool { return strings.Contains(r.cli(t, "status", "--json").ok(t), text) }, r.frontend.daemon)
}

// restart leaves no pause, as `systemctl restart` does not.
func (r *rekeying) restart(t *testing.T) {
	t.Helper()
	r.stop(t)
	r.start(t)
	r.awaitMaster(t, `"signing":true`)
}

// awaitBoth asks for the pillar, which the master signs with its key.
func (r *rekeying) awaitBoth(t *testing.T) {
	t.Helper()
	for _, minion := range []saltDaemon{r.usual, r.strict} {
		waitFor(t, minion.id+" to get its pillar", func() bool { return r.ask(t, minion.id, "pillar.items") == "{}" }, minion.daemon, r.daemon)
		assert.Equal(t, readFile(t, r.pki("master.pub")), readFile(t, minion.pki("minion_master.pub")))
	}
}

// signIn starts a program of its own, which signs in afresh with the minion's files.
func (r *rekeying) signIn(t *testing.T, minion saltDaemon) {
	t.Helper()
	run(t, "salt-call", "-c", minion.dir, "pillar.items").ok(t)
}

func (r *rekeying) rekey(t *testing.T) {
	old := readFile(t, r.pki("master.pub"))
	said := r.cli(t, "master", "rekey").ok(t)
	assert.Equal(t, said, r.cli(t, "master", "rekey").ok(t), "a repeat makes no further key")
	r.frontend.kill(t)
	r.frontend.start(t)
	r.awaitMaster(t, "salt-rekey-waiting")
	r.signIn(t, r.strict)
	require.Equal(t, old, readFile(t, r.pki("master.pub")))

	r.restart(t)
	require.NotEqual(t, old, readFile(t, r.pki("master.pub")))
	r.awaitBoth(t)
	assert.Empty(t, r.frontendStatus(t, r.frontend).Problems)
}

func (r *rekeying) awaitMinions(t *testing.T, want string) {
	t.Helper()
	waitFor(t, "the minions to be "+want, func() bool {
		var rotation struct{ Minions json.RawMessage }
		require.NoError(t, json.Unmarshal([]byte(r.cli(t, "master", "rotate-signing-key", "--json").ok(t)), &rotation))
		return string(rotation.Minions) == want
	}, r.frontend.daemon)
}

func (r *rekeying) rotate(t *testing.T) {
	step := func(name string) result { return r.cli(t, "master", "rotate-signing-key", name) }
	old := r.cli(t, "master", "signing-key").ok(t)
	step("begin").ok(t)
	require.NoError(t, os.WriteFile(filepath.Join(r.dir, "states", "master_sign.sls"), []byte(step("state").ok(t)), 0o644))
	r.awaitMinions(t, `{"moved":0,"not_moved":[],"unknown":["strict","usual"]}`)
	apply := func(minion saltDaemon, more ...string) {
		run(t, "salt", append([]string{"-c", r.dir, "--async", minion.id, "state.apply", "master_sign"}, more...)...).ok(t)
	}
	apply(r.usual)
	apply(r.strict, "test=True")
	r.awaitMinions(t, `{"moved":1,"not_moved":["strict"],"unknown":[]}`)
	assert.Contains(t, step("activate").stderr, "(1, such as strict)")
	assert.Contains(t, r.cli(t, "master", "rekey").stderr, "is being replaced")
	// It holds the new key, and the master still sends the old signature.
	r.signIn(t, r.usual)

	apply(r.strict)
	r.awaitMinions(t, `{"moved":2,"not_moved":[],"unknown":[]}`)
	step("activate").ok(t)
	r.awaitMaster(t, "salt-restart-due")
	next := r.cli(t, "master", "signing-key").ok(t)
	assert.NotEqual(t, old, next)
	assert.Equal(t, next, readFile(t, r.usual.pki("master_sign.pub")))

	// With a new key for the master, every minion has to verify the new signature.
	r.cli(t, "master", "rekey").ok(t)
	r.restart(t)
	r.awaitBoth(t)
	assert.Empty(t, r.frontendStatus(t, r.frontend).Problems)
	assert.Contains(t, r.cli(t, "master", "rotate-signing-key", "--json").ok(t), `"signed_by":"current","sends":true`)
}
