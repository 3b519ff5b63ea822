//go:build interop && linux

package interop

import (
	"encoding/pem"
	"fmt"
	"io/fs"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

// hostToken returns a file that holds a new agent's token.
func (f *fleet) hostToken(t *testing.T, name string, flags ...string) string {
	t.Helper()
	return writeFile(t, t.TempDir(), "token", f.cli(t, append([]string{"token", "create", "--role", "agent", "--name", name}, flags...)...).ok(t))
}

// bootstrapHost runs bootstrap with no access to the authority's directory.
func bootstrapHost(t *testing.T, via *server, kind, name, tokenFile string, flags ...string) string {
	t.Helper()
	args := []string{"bootstrap", kind, "--server", fmt.Sprint("localhost:", via.port), "--name", name, "--token-file", tokenFile, "--key-type", "rsa-2048"}
	return fleetpki(t, t.TempDir(), append(args, flags...)...).ok(t)
}

// layout maps what is under dir to its mode, with NAME for a host's name.
func layout(t *testing.T, dir, name string) map[string]string {
	t.Helper()
	modes := map[string]string{}
	require.NoError(t, fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		require.NoError(t, err)
		info, err := entry.Info()
		require.NoError(t, err)
		modes[strings.ReplaceAll(path, name, "NAME")] = info.Mode().String()
		return nil
	}))
	return modes
}

func TestOneTokenBootstrapsAnAgentAndAMinion(t *testing.T) {
	need(t, "puppet")
	need(t, "salt")
	const name = "web1.example.test"
	f, compiler := startFleet(t, "--key-type", "ec-p256"), httptest.NewServer(standInCompiler())
	defer compiler.Close()
	m := configureSigningMaster(t, "master-a", "127.0.0.1", freePort(t), settings{"publish_port": freePort(t)})
	s := f.startSite(t, m, append(m.frontendFlags(), "--puppet-upstream", compiler.URL)...)

	build := func(tokenFile string) (*agent, saltDaemon) {
		a := newAgent(t, name, s.frontend.port)
		bootstrapHost(t, s.frontend, "puppet", name, tokenFile, "--ssldir", a.ssl(""))
		assert.Contains(t, a.run(t).stdout, "SUCCESS, DN CN="+name)

		minion := configureSalt(t, "minion", name, m.minionSettings(), settings{"verify_master_pubkey_sign": true})
		assert.Contains(t, bootstrapHost(t, s.frontend, "salt", name, tokenFile, "--pki-dir", minion.pki()), "verify_master_pubkey_sign: True")
		assert.Equal(t, map[string]string{".": "drwx------", "minion.pem": "-r--------", "minion.pub": "-rw-r--r--", "master_sign.pub": "-rw-r--r--"},
			layout(t, minion.pki(), name))
		f.awaitEnforced(t, s.frontend)
		minion.start(t)
		s.awaitAnswer(t, minion)
		return a, minion
	}
	old, oldMinion := build(f.hostToken(t, name))
	oldMinion.kill(t)

	_, minion := build(f.hostToken(t, name, "--replace"))
	assert.Equal(t, readFile(t, minion.pki("minion.pub")), readFile(t, s.pki("minions", name)))
	old.isRefused(t, "revoked")
}

func TestABootstrappedMinionTellsItsMasterFromAnother(t *testing.T) {
	need(t, "salt")
	t.Parallel()
	f, own, other := startFleet(t), startMaster(t, "own", nil), startMaster(t, "other", settings{"auto_accept": true})
	s := site{own, f.addFrontend(t, "own.example.test", own.frontendFlags()...)}
	waitFor(t, "the master's key to be known", func() bool { return strings.Contains(f.cli(t, "master", "list").stdout, s.frontend.name) })
	start := func(id string, m *master) saltDaemon {
		minion := configureSalt(t, "minion", id, m.minionSettings())
		bootstrapHost(t, s.frontend, "salt", id, f.hostToken(t, id), "--pki-dir", minion.pki())
		f.awaitEnforced(t, s.frontend)
		minion.start(t)
		return minion
	}
	s.awaitAnswer(t, start("web1", own))
	misled := start("web2", other)
	waitFor(t, "the minion to refuse the other master", func() bool {
		return exists(filepath.Join(misled.dir, "log")) && misled.logged(t, "The master key has changed") > 0
	})
}

func TestAStockAgentEnrolsWithATokenAndBootstrapMatchesIt(t *testing.T) {
	need(t, "puppet")
	const facts = "extension_requests: {pp_role: wëb, pp_zone: yes, pp_cluster: 010, pp_software_version: 1.10, pp_uuid: '007', 1.3.6.1.4.1.34380.1.2.1: 1_000}\n"
	f := startFleet(t, "--key-type", "ec-p256")
	frontend := f.addFrontend(t, "c1.example.test")
	tokenFile := f.hostToken(t, "web*", "--uses", "2")
	secret := strings.TrimSpace(readFile(t, tokenFile))
	stockAgent := func(name string) *agent {
		a := newAgent(t, name, frontend.port, shortKey)
		writeFile(t, a.dir, "csr_attributes.yaml", facts+"custom_attributes: {1.2.840.113549.1.9.7: "+secret+"}\n")
		return a
	}
	stock, ours := stockAgent("web1.example.test"), stockAgent("web2.example.test")
	stock.bootstrap(t).ok(t)
	bootstrapHost(t, frontend, "puppet", ours.name, tokenFile, "--ssldir", ours.ssl(""))
	assert.Equal(t, layout(t, stock.ssl(""), stock.name), layout(t, ours.ssl(""), ours.name))
	for _, file := range []string{"certs/ca.pem", "crl.pem"} {
		assert.Equal(t, readFile(t, stock.ssl(file)), readFile(t, ours.ssl(file)))
	}
	require.Len(t, ca.SubjectOf(stock.certificate(t)).Extensions, 6)
	assert.ElementsMatch(t, ca.SubjectOf(stock.certificate(t)).Extensions, ca.SubjectOf(ours.certificate(t)).Extensions)

	// The token does not cover this name, so the request waits, and is stored and served.
	waiting := stockAgent("db1.example.test")
	waiting.puppet(t, "ssl", "submit_request").ok(t)
	f.awaitEnforced(t, frontend)
	holdsToken := func(text string) bool {
		for block, rest := pem.Decode([]byte(text)); block != nil; block, rest = pem.Decode(rest) {
			text += string(block.Bytes)
		}
		return strings.Contains(text, secret[len(secret)-40:])
	}
	require.True(t, holdsToken(readFile(t, waiting.ssl("certificate_requests/"+waiting.name+".pem"))), "the agent's own copy")
	for _, s := range []*server{f.authority, frontend} {
		assert.False(t, holdsToken(s.get(t, requestPath+waiting.name)), "the request that %s serves", s.name)
		assert.False(t, holdsToken(readFile(t, fmt.Sprintf("/proc/%d/fd/2", s.pid))), "the log of %s", s.name)
		files := digests(t, s.dir)
		require.NotEmpty(t, files)
		for file := range files {
			assert.False(t, holdsToken(readFile(t, filepath.Join(s.dir, file))), "%s of %s", file, s.name)
		}
	}
}
