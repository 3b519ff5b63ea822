//go:build interop && linux

package interop

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/cli/doctor"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestDoctorSaltCuresAStaleMasterKey(t *testing.T) {
	need(t, "salt")
	m := startMaster(t, "master-a", settings{"auto_accept": true})
	minion := startMinion(t, "web1", m, nil)
	restartAfter := func(change func()) {
		t.Helper()
		select {
		case <-minion.ended:
		default:
			minion.kill(t)
		}
		// Salt takes a killed process that nobody has reaped yet for a running one.
		require.NoError(t, os.RemoveAll(filepath.Join(minion.dir, "var", "run")))
		change()
		minion.start(t)
	}
	const ready = "Minion is ready to receive requests"
	awaitLog := func(text string, count int) {
		t.Helper()
		waitFor(t, "the minion to log "+text, func() bool {
			return exists(filepath.Join(minion.dir, "log")) && minion.logged(t, text) >= count
		}, m.daemon)
	}
	diagnose := func(flags ...string) []doctor.Finding {
		t.Helper()
		own, masters := digests(t, minion.pki()), digests(t, m.pki())
		r := fleetpki(t, t.TempDir(), append([]string{"doctor", "salt", "--json", "--timeout", "3m", "--master", loopback(m.port)}, flags...)...)
		assert.Equal(t, own, digests(t, minion.pki()))
		assert.Equal(t, masters, digests(t, m.pki()))
		var findings []doctor.Finding
		require.NoError(t, json.Unmarshal([]byte(r.stdout), &findings), r)
		faults := slices.DeleteFunc(findings, func(f doctor.Finding) bool { return f.OK })
		require.Equal(t, min(len(faults), 1), r.code, r)
		assert.Equal(t, len(faults) == 0, strings.Contains(r.stdout, "crypto library"), r)
		return faults
	}
	flags := []string{"--pki-dir", minion.pki(), "--name", "web1"}

	awaitLog(ready, 1)
	require.Empty(t, diagnose(flags...))
	require.Empty(t, diagnose("--config", filepath.Join(minion.dir, "minion")))

	restartAfter(func() { writeFile(t, minion.pki(), "minion_master.pub", fleettest.SaltKey(t, 1)) })
	awaitLog("The master key has changed", 1)
	awaitLog("The Salt Master server's public key did not authenticate!", 1)
	faults := diagnose(flags...)
	require.Len(t, faults, 1)
	require.Equal(t, "master-key-stale", faults[0].Check)

	restartAfter(func() {
		for line := range strings.Lines(faults[0].Fix) {
			if strings.HasPrefix(line, " ") {
				run(t, "sh", "-c", line).ok(t)
			}
		}
	})
	awaitLog(ready, 2)
	waitFor(t, "the minion to answer", func() bool { return m.ping(t, "web1") }, m.daemon, minion.daemon)
	require.Empty(t, diagnose(flags...))
}

func TestDoctorSaltJudgesMasterFingerAsTheMinionDoes(t *testing.T) {
	need(t, "salt")
	m := startMaster(t, "master-a", settings{"auto_accept": true, "hash_type": "sha512"})
	fingerprint := regexp.MustCompile(`([0-9a-f]{2}:){15,}[0-9a-f]{2}`)
	// try returns the doctor's advice, which must be empty just if the minion gets in.
	try := func(id, hashType, finger string) (advised string) {
		t.Helper()
		minion := startMinion(t, id, m, settings{"hash_type": hashType, "master_finger": finger})
		var admitted bool
		waitFor(t, id+" to get in or give up", func() bool {
			if !exists(filepath.Join(minion.dir, "log")) {
				return false
			}
			admitted = minion.logged(t, "Minion is ready to receive requests") > 0
			return admitted || minion.logged(t, "Does not match the authenticating master's key") > 0
		}, m.daemon)
		r := fleetpki(t, t.TempDir(), "doctor", "salt", "--timeout", "3m", "--master", loopback(m.port), "--config", filepath.Join(minion.dir, "minion"))
		require.Equal(t, admitted, r.code == 0, r)
		_, fix, _ := strings.Cut(r.stdout, `set "master_finger: `)
		return fingerprint.FindString(fix)
	}
	// Salt 3008 names the key after the master.
	printed := fingerprint.FindString(run(t, "salt-key", "-c", m.dir, "-f", "*.pub", "--out", "txt").ok(t))
	require.NotEmpty(t, printed)
	t.Logf("the doctor's advice on what salt-key printed: %q", try("web1", "sha512", printed))

	advised := try("web2", "blake2b", printed)
	require.NotEmpty(t, advised)
	assert.Empty(t, try("web3", "blake2b", advised))
}
