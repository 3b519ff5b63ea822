package saltdoctor

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-zeromq/zmq4"
	"github.com/go-zeromq/zmq4/security/null"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/cli/doctor"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/saltwiretest"
)

const workers = 3

var (
	minionKey, masterKey, signingKey, otherKey = lazyKey(), lazyKey(), lazyKey(), lazyKey()

	settingIn = regexp.MustCompile(`set "([^"]+)" in `)
)

func lazyKey() func() *rsa.PrivateKey {
	return sync.OnceValue(func() *rsa.PrivateKey {
		key, err := rsa.GenerateKey(rand.Reader, 2048)
		if err != nil {
			panic(err)
		}
		return key
	})
}

// site is a healthy minion and its master. One directory has the master's keys
// and the minion's configuration, and pki below it the minion's keys.
type site struct {
	t       *testing.T
	dir, id string
	fake    saltwiretest.Config
	master  *saltwiretest.Master
	claims  []Claim

	configError error
}

func newSite(t *testing.T) *site {
	t.Helper()
	s := &site{t: t, dir: filepath.Join(t.TempDir(), "salt's files"), id: "web1", fake: saltwiretest.Config{Key: masterKey()}}
	require.NoError(t, os.MkdirAll(s.path("pki"), 0o700))
	s.writePrivate("pki/minion.pem", minionKey())
	s.write("pki/minion.pub", s.text(minionKey()))
	s.write("master.pub", s.text(masterKey()))
	s.write("pki/minion_master.pub", s.text(masterKey()))
	return s
}

func (s *site) Claims(context.Context, string) ([]Claim, error) { return s.claims, nil }

func (s *site) Command(words ...string) string { return "fleetpki " + strings.Join(words, " ") }

func (s *site) path(name string) string { return filepath.Join(s.dir, name) }

// read returns nothing for a missing file.
func (s *site) read(name string) string {
	text, _ := os.ReadFile(s.path(name))
	return string(text)
}

func (s *site) write(name, text string) {
	require.NoError(s.t, os.WriteFile(s.path(name), []byte(text), 0o600))
}

func (s *site) writePrivate(name string, key *rsa.PrivateKey) {
	text, err := keyfile.Encode(key)
	require.NoError(s.t, err)
	s.write(name, string(text))
}

func (s *site) remove(name string) { require.NoError(s.t, os.Remove(s.path(name))) }

func (s *site) text(key *rsa.PrivateKey) string {
	text, err := keystore.PublicText(&key.PublicKey)
	require.NoError(s.t, err)
	return text
}

// sign signs master.pub as it is, and gives the minion the key to verify it.
func (s *site) sign(hash crypto.Hash) {
	signature, err := keystore.SignMaster(signingKey(), s.read("master.pub"), hash)
	require.NoError(s.t, err)
	s.write("master_pubkey_signature", signature)
	s.writePrivate("master_sign.pem", signingKey())
	s.write("pki/master_sign.pub", s.text(signingKey()))
}

func (s *site) minionFiles() map[string]string {
	files := map[string]string{}
	entries, _ := os.ReadDir(s.path("pki"))
	for _, entry := range entries {
		files[entry.Name()] = s.read("pki/" + entry.Name())
	}
	return files
}

// diagnose starts the master afresh from its files.
func (s *site) diagnose() []doctor.Finding {
	s.fake.KeyText, s.fake.Signature = s.read("master.pub"), s.read("master_pubkey_signature")
	s.master = saltwiretest.Start(s.t, s.fake)
	options := Options{Master: s.master.Address, PKIDir: s.path("pki"), ID: s.id, Workers: workers, Timeout: time.Minute, ConfigError: s.configError}
	if s.read("minion") != "" {
		var err error
		options.Config, err = saltconfig.ReadMinion(s.path("minion"))
		require.NoError(s.t, err)
	}
	if s.claims != nil {
		options.Authority = s
	}
	before := s.minionFiles()
	findings, err := Diagnose(s.t.Context(), options)
	require.NoError(s.t, err)
	require.Equal(s.t, before, s.minionFiles())
	return findings
}

func (s *site) onlyFault(check string) doctor.Finding {
	found := faults(s.diagnose())
	require.Len(s.t, found, 1)
	require.Equal(s.t, check, found[0].Check, found[0].Cause)
	return found[0]
}

// signIns returns the keys offered in the last run, other than by probes.
func (s *site) signIns() (keys []string) {
	for _, request := range s.master.Requests() {
		if keystore.CheckID(request.ID) == nil {
			require.Equal(s.t, s.id, request.ID)
			keys = append(keys, request.Pub)
		}
	}
	return keys
}

// runCommands runs a fix's commands, but for those that need a real key store.
func (s *site) runCommands(f doctor.Finding) {
	for _, program := range []string{"sh", "openssl"} {
		if _, err := exec.LookPath(program); err != nil {
			s.t.Skipf("cannot run the fix: %v", err)
		}
	}
	for line := range strings.Lines(f.Fix) {
		if strings.HasPrefix(line, indent) && !slices.Contains([]string{"salt-key", "fleetpki"}, strings.Fields(line)[0]) {
			shell := exec.CommandContext(s.t.Context(), "sh", "-c", line)
			shell.Dir = s.dir
			output, err := shell.CombinedOutput()
			require.NoError(s.t, err, "%s%s", line, output)
		}
	}
}

func faults(findings []doctor.Finding) []doctor.Finding {
	return slices.DeleteFunc(slices.Clone(findings), func(f doctor.Finding) bool { return f.OK })
}

func relay(conn net.Conn, address string) {
	upstream, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	defer upstream.Close()
	go func() { _, _ = io.Copy(conn, upstream) }()
	_, _ = io.Copy(upstream, conn)
}

// swallow takes a request and hangs up, which is silence without the wait.
func swallow(conn net.Conn) {
	if peer, err := zmq4.Open(conn, null.Security(), zmq4.Router, nil, true, nil); err == nil {
		_, _ = peer.RecvMsg()
	}
}
