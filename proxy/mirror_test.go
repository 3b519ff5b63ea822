//go:build unix

package proxy_test

import (
	"crypto"
	"crypto/rsa"
	"crypto/tls"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/fleetpki/fleetpki/proxy"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const (
	bundleFile = "certs/ca.pem"
	crlFile    = "crl.pem"
	certFile   = "certs/c1.pem"
	keyFile    = "private_keys/c1.pem"
)

// mirror is a frontend with an ssldir and a compiler, whose reload command notes what it finds there.
type mirror struct {
	*frontend
	compiler *standIn
	journal  string
}

func newMirror(t *testing.T, a *fleettest.Authority) *mirror {
	t.Helper()
	return newNamedMirror(t, a, "c1")
}

// newNamedMirror has a compiler that the first reload starts, and that rereads CRLs as Puppet Server does.
func newNamedMirror(t *testing.T, a *fleettest.Authority, name string) *mirror {
	t.Helper()
	ssldir := filepath.Join(t.TempDir(), "puppet", "ssl")
	m := &mirror{compiler: newStandIn(t, ssldir, name), journal: filepath.Join(t.TempDir(), "reloads")}
	m.compiler.set(habits{puppetServer: true, watches: true})
	m.frontend = newNamedPuppetFrontend(t, a, name)
	m.config.PuppetSSLDir, m.config.PuppetProbe = ssldir, m.compiler.address
	m.config.PuppetReload = fmt.Sprintf("cd %q; { cat certs/%s.pem private_keys/%[2]s.pem; echo reloaded; } >> %q; touch %q", ssldir, name, m.journal, m.compiler.signal)
	writeFile(t, m.journal, "")
	return m
}

// startMirror brings a key along, which spares the test an RSA one.
func startMirror(t *testing.T, a *fleettest.Authority) *mirror {
	t.Helper()
	m := newMirror(t, a)
	m.putKey(fleettest.NewKey(t))
	m.start()
	m.expectReloads(1)
	return m
}

func (m *mirror) ssl(name string) string { return filepath.Join(m.config.PuppetSSLDir, name) }

func (m *mirror) text(name string) string {
	text, _ := os.ReadFile(m.ssl(name))
	return string(text)
}

// put replaces a file in one step, since the mirror would rightly report one that it found empty.
func (m *mirror) put(name string, text []byte) {
	staged := filepath.Join(m.t.TempDir(), "staged")
	writeFile(m.t, staged, string(text))
	require.NoError(m.t, os.MkdirAll(filepath.Dir(m.ssl(name)), 0o755))
	require.NoError(m.t, os.Rename(staged, m.ssl(name)))
}

func (m *mirror) putKey(key crypto.PrivateKey) {
	text, err := keyfile.Encode(key.(crypto.Signer))
	require.NoError(m.t, err)
	m.put("private_keys/"+m.name+".pem", text)
}

func (m *mirror) pair() tls.Certificate {
	m.t.Helper()
	pair, err := tls.LoadX509KeyPair(m.ssl(certFile), m.ssl(keyFile))
	require.NoError(m.t, err)
	return pair
}

func (m *mirror) awaitText(name, want string) {
	m.t.Helper()
	eventually(m.t, name+" is right", func() bool {
		info, err := os.Stat(m.ssl(name))
		return err == nil && info.Mode() == 0o644 && m.text(name) == want
	})
}

func (m *mirror) currentCRLs() string {
	return m.authority.Puppet().Get("certificate_revocation_list/ca").Body
}

// expectReloads also checks that each reload found a key with its certificate.
func (m *mirror) expectReloads(want int) {
	m.t.Helper()
	eventually(m.t, "the compiler is reloaded", func() bool { return m.log.count("reloaded the compiler") >= want })
	// A further reload would have begun before the CRLs count as read.
	m.awaitInForce(0)
	found := strings.SplitAfter(readFile(m.t, m.journal), "reloaded\n")
	require.Len(m.t, found, want+1)
	for _, files := range found[:want] {
		_, err := tls.X509KeyPair([]byte(files), []byte(files))
		require.NoError(m.t, err)
	}
}

func (m *mirror) keptAside() (texts []string) {
	paths, err := filepath.Glob(m.ssl("fleetpki-set-aside/*/*.pem"))
	require.NoError(m.t, err)
	for _, path := range paths {
		texts = append(texts, readFile(m.t, path))
	}
	return texts
}

// strayFiles are what a compiler writes when it starts with its CA on.
func strayFiles(t *testing.T, key crypto.Signer) map[string]string {
	t.Helper()
	root, err := ca.NewRoot("Puppet CA: c1", fleettest.NewKey(t), time.Now(), time.Hour)
	require.NoError(t, err)
	cert, err := root.Issue(ca.Subject{Name: "c1", PublicKey: key.Public()}, ca.Node, time.Now(), time.Hour)
	require.NoError(t, err)
	crl, err := root.SignCRL(nil, nil, time.Now())
	require.NoError(t, err)
	bundle := string(ca.EncodeCertificates(root.Certificate()))
	return map[string]string{bundleFile: bundle, "ca/ca_crt.pem": bundle, crlFile: string(ca.EncodeCRL(crl)), certFile: string(ca.EncodeCertificates(cert))}
}

func (m *mirror) putStray() map[string]string {
	key := fleettest.NewKey(m.t)
	files := strayFiles(m.t, key)
	m.putKey(key)
	for name, text := range files {
		m.put(name, []byte(text))
	}
	return files
}

func TestAnEmptySSLDirIsFilledAndReloadedOnce(t *testing.T) {
	t.Parallel()
	a, upstream := fleettest.StartAuthority(t), httptest.NewServer(http.NotFoundHandler())
	defer upstream.Close()
	m := newMirror(t, a)
	m.config.PuppetUpstream, m.config.PuppetProbe = upstream.URL, ""
	m.start()

	assert.Equal(t, "404 page not found\n", m.Get("/puppet/v3/environments").Body, "the modes combine")
	assert.Equal(t, readFile(t, filepath.Join(a.Dir, "ca.pem")), m.text(bundleFile))
	assert.Equal(t, m.currentCRLs(), m.text(crlFile))
	pair := m.pair()
	assert.Len(t, pair.Certificate, 2)
	assert.IsType(t, &rsa.PrivateKey{}, pair.PrivateKey)
	require.NoError(t, pair.Leaf.VerifyHostname("127.0.0.1"))
	for name, mode := range map[string]fs.FileMode{".": 0o771, "certs": 0o755, "private_keys": 0o750, bundleFile: 0o644, crlFile: 0o644, certFile: 0o644, keyFile: 0o640} {
		info, err := os.Stat(m.ssl(name))
		require.NoError(t, err)
		assert.Equal(t, mode, info.Mode().Perm(), name)
	}
	m.expectReloads(1)

	a.Enrol("web1")
	m.awaitInForce(revoke(t, a, fleettest.Names("web1")))
	assert.Equal(t, m.currentCRLs(), m.text(crlFile))
	m.stop()
	m.start()
	m.expectReloads(1)
	assert.Empty(t, m.keptAside())
	assert.NoFileExists(t, filepath.Join(m.config.Dir, "compiler-key.pem"))
	m.awaitNoProblem()
}

func TestFilesGoToTheSSLDirsOwnerOrTheOneGiven(t *testing.T) {
	t.Parallel()
	if os.Geteuid() != 0 {
		t.Skip("only root can give files away")
	}
	m := newMirror(t, fleettest.StartAuthority(t))
	m.putKey(fleettest.NewKey(t))
	require.NoError(t, os.Chown(m.ssl("."), 4001, 4002))
	for _, want := range []durable.Owner{{UID: 4001, GID: 4002}, {UID: 4003, GID: 4004}} {
		m.start()
		for _, name := range []string{".", "certs", "private_keys", bundleFile, crlFile, certFile, keyFile} {
			owner, err := durable.OwnerOf(m.ssl(name))
			require.NoError(t, err)
			assert.Equal(t, want, *owner, name)
		}
		m.stop()
		m.config.PuppetOwner = "4003:4004"
	}
}

func TestAStrayCAIsSetAside(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	m := newMirror(t, a)
	stray := m.putStray()
	key := m.text(keyFile)
	m.start()

	assert.Equal(t, a.Puppet().Certificate("c1"), m.pair().Leaf)
	assert.Equal(t, key, m.text(keyFile))
	assert.Equal(t, m.currentCRLs(), m.text(crlFile))
	assert.ElementsMatch(t, []string{stray[bundleFile], stray[crlFile], stray[certFile]}, m.keptAside())
	assert.NoDirExists(t, m.ssl("ca"))
	moved, _ := filepath.Glob(m.ssl("fleetpki-set-aside/*/ca/ca_crt.pem"))
	assert.Len(t, moved, 1)
	m.expectReloads(1)
	m.awaitNoProblem()
}

func TestTheCompilersOwnCertificateIsKept(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	own, m := a.Enrol("c1"), newMirror(t, a)
	bundle := a.Puppet().Get("certificate/ca").Body
	m.putKey(own.PrivateKey)
	m.put(certFile, ca.EncodeCertificates(own.Leaf))
	m.put("ca/ca_crt.pem", []byte(bundle))
	m.start()

	assert.Equal(t, own.Leaf, m.pair().Leaf)
	assert.Len(t, m.pair().Certificate, 2)
	m.awaitProblem("lacks the token's alt names 127.0.0.1")
	m.awaitFinding("puppet-ca-copy", finding.Warning, "move that directory to a safe place")
	assert.FileExists(t, m.ssl("ca/ca_crt.pem"))
	m.expectReloads(1)

	// Its agent writes the same things in another spelling.
	whole := m.text(certFile)
	m.put(certFile, ca.EncodeCertificates(own.Leaf))
	m.put(bundleFile, []byte(strings.ReplaceAll(bundle, "-\n-", "-\n\n-")))
	m.awaitText(certFile, whole)
	m.awaitText(bundleFile, bundle)
	m.expectReloads(1)

	renewal := a.Puppet(own).Do(http.MethodPost, "certificate_renewal", nil)
	require.Equal(t, http.StatusOK, renewal.Status)
	m.put(certFile, []byte(renewal.Body))
	eventually(t, "the intermediate is appended", func() bool { return strings.Count(m.text(certFile), "BEGIN") == 2 })
	assert.True(t, strings.HasPrefix(m.text(certFile), renewal.Body))
	assert.Empty(t, m.keptAside())

	m.awaitFinding("puppet-names", finding.Fault, "fleetpki clean --kind puppet c1")
	cleanCompiler(t, a)
	require.NoError(t, os.Rename(m.ssl("ca"), filepath.Join(t.TempDir(), "ca")))
	m.awaitNoProblem()
	require.NoError(t, m.pair().Leaf.VerifyHostname("127.0.0.1"))
}

func TestACAThatTheCompilerMakesLaterIsReported(t *testing.T) {
	t.Parallel()
	m := startMirror(t, fleettest.StartAuthority(t))
	made := filepath.Join(t.TempDir(), "ca")
	writeFile(t, filepath.Join(made, "ca_crt.pem"), strayFiles(t, fleettest.NewKey(t))[bundleFile])
	require.NoError(t, os.Rename(made, m.ssl("ca")))
	m.awaitFinding("puppet-own-ca", finding.Fault, "move that directory away")
	require.NoError(t, os.Rename(m.ssl("ca"), made))
	m.awaitNoProblem()
}

func TestAnSSLDirThatCannotBeWrittenBlocksARevocation(t *testing.T) {
	t.Parallel()
	m, agent := startCompiler(t, habits{})
	parent, away, file := filepath.Dir(m.config.PuppetSSLDir), filepath.Join(t.TempDir(), "away"), filepath.Join(t.TempDir(), "file")
	// The mirror would make a missing directory anew, so the path is never without something.
	pointAt := func(target string) {
		require.NoError(t, os.Symlink(target, parent+".next"))
		require.NoError(t, os.Rename(parent+".next", parent))
	}
	m.stop()
	require.NoError(t, os.Rename(parent, away))
	pointAt(away)
	m.start()
	writeFile(t, file, "")
	pointAt(file)
	revision := m.revokeAgent()
	assert.True(t, m.awaitStraggler(revision, "cannot keep").GetBlocked())
	m.awaitFinding("puppet-ssldir", finding.Fault, "is a directory")
	assert.Equal(t, http.StatusOK, m.Get("/status/v1/simple").Status)

	pointAt(away)
	m.awaitInForce(revision)
	assert.False(t, m.compiler.accepts(agent))
	m.awaitNoProblem()
}

func TestADamagedCRLIsRepaired(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	m := startMirror(t, a)
	older, stray := m.text(crlFile), strayFiles(t, fleettest.NewKey(t))[crlFile]
	a.Enrol("web1")
	m.awaitInForce(revoke(t, a, fleettest.Names("web1")))
	want, path := m.currentCRLs(), m.ssl(crlFile)

	for _, tt := range []struct {
		fault  string
		damage func() error
	}{
		{"another CA's list", func() error { return durable.WriteFile(path, []byte(stray), 0o644) }},
		{"cut short", func() error { return os.Truncate(path, int64(len(want)-40)) }},
		{"another CA's list", func() error { return durable.WriteFile(path, []byte(stray), 0o644) }},
		{"deleted", func() error { return os.Remove(path) }},
		{"another mode", func() error { return os.Chmod(path, 0o600) }},
		{"an older list", func() error { return durable.WriteFile(path, []byte(older), 0o644) }},
	} {
		require.NoError(t, tt.damage())
		m.awaitText(crlFile, want)
		m.awaitProblem(tt.fault)
	}
	m.awaitFinding("puppet-drift", finding.Warning, "when the frontend restarts")
	assert.Equal(t, []string{stray}, m.keptAside())
	m.stop()
	m.start()
	m.awaitNoProblem()
}

func TestAnOutageNeitherStopsRepairsNorRollsTheCRLBack(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	m := startMirror(t, a)
	cert, bundle := m.text(certFile), m.text(bundleFile)
	m.stop()
	a.Enrol("web1")
	revoke(t, a, fleettest.Names("web1"))
	newer := m.currentCRLs()
	a.Stop()

	m.put(crlFile, []byte(newer))
	require.NoError(t, os.RemoveAll(m.ssl("certs")))
	m.start()
	assert.Equal(t, cert, m.text(certFile))
	assert.Equal(t, bundle, m.text(bundleFile))
	assert.Equal(t, newer, m.text(crlFile))
	require.NoError(t, os.Remove(m.ssl(crlFile)))
	m.awaitText(crlFile, newer)
}

func TestARevokedCompilerGetsANewKey(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	m := startMirror(t, a)
	old, oldKey := m.pair().Leaf, m.text(keyFile)
	m.awaitInForce(revoke(t, a, &pb.Selection{Targets: []*pb.Target{{Name: "c1", Kind: pb.Kind_KIND_PUPPET}}}))
	assert.Equal(t, m.currentCRLs(), m.text(crlFile))
	m.awaitFinding("puppet-certificate", finding.Fault, "fleetpki clean --kind puppet c1")
	assert.Equal(t, http.StatusOK, m.Get("/status/v1/simple").Status)

	m.stop()
	require.NoError(t, os.Remove(m.ssl(certFile)))
	cleanCompiler(t, a)
	m.start()
	assert.False(t, ca.SameKey(old.PublicKey, m.pair().Leaf.PublicKey))
	assert.Contains(t, m.keptAside(), oldKey)
	m.expectReloads(2)
	m.awaitNoProblem()
}

func cleanCompiler(t *testing.T, a *fleettest.Authority) {
	t.Helper()
	reply, err := a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: "c1", Kind: pb.Kind_KIND_PUPPET}}}})
	changed(t, reply, err)
}

func TestANameThatIsTakenLeavesAStrayCompilerWhole(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	a.Enrol("c1")
	m := newMirror(t, a)
	stray := m.putStray()
	m.start()
	assert.True(t, m.awaitStraggler(0, "certified for another key").GetBlocked())
	for name, text := range stray {
		assert.Equal(t, text, m.text(name), name)
	}
	report, _ := m.report()
	assert.Zero(t, report.GetCrlGeneration())

	cleanCompiler(t, a)
	m.expectReloads(1)
	m.awaitNoProblem()
}

func TestAReloadIsDueUntilOneSucceedsOrIsVouchedFor(t *testing.T) {
	t.Parallel()
	for name, cure := range map[string]func(*mirror, string){
		"a command is given": func(m *mirror, reload string) {
			m.stop()
			m.config.PuppetReload = reload
			m.start()
		},
		"the compiler starts": func(m *mirror, _ string) { m.compiler.reloadByHand() },
		"the ledger is deleted": func(m *mirror, _ string) {
			m.stop()
			m.compiler.reloadByHand() // The frontend does not see this.
			eventually(m.t, "the compiler runs", func() bool { return !exists(m.compiler.signal) })
			require.NoError(m.t, os.Remove(filepath.Join(m.config.Dir, "compiler-loaded.json")))
			m.start()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := newMirror(t, fleettest.StartAuthority(t))
			m.putKey(fleettest.NewKey(t))
			reload := m.config.PuppetReload
			m.config.PuppetReload = ""
			m.start()
			m.stop()
			m.start()
			m.awaitFinding("puppet-reload-due", finding.Fault, "compiler-loaded.json")
			assert.True(t, m.awaitStraggler(0, "a reload of the compiler is due").GetBlocked())
			cure(m, reload)
			m.awaitInForce(0)
		})
	}
}

func TestAStuckReloadHoldsNoFileBack(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	m := newMirror(t, a)
	m.putKey(fleettest.NewKey(t))
	m.config.PuppetReload = "sleep 600"
	m.start()
	a.Enrol("web1")
	revision := m.revokeAgent()
	m.awaitText(crlFile, m.currentCRLs())
	m.awaitStraggler(revision, "the --puppet-reload command is still running")
}

func TestInFrontModeADueReloadHoldsNothingBack(t *testing.T) {
	t.Parallel()
	a, upstream := fleettest.StartAuthority(t), httptest.NewServer(http.NotFoundHandler())
	defer upstream.Close()
	m := newMirror(t, a)
	m.putKey(fleettest.NewKey(t))
	m.config.PuppetUpstream, m.config.PuppetProbe, m.config.PuppetReload = upstream.URL, "", ""
	m.start()
	m.awaitFinding("puppet-reload-due", finding.Warning, "reload it")
	a.Enrol("web1")
	m.awaitInForce(m.revokeAgent())
}

func TestTheCompilersCertificateIsRenewed(t *testing.T) {
	t.Parallel()
	var ahead atomic.Int64
	now := func() time.Time { return time.Now().Add(time.Duration(ahead.Load())) }
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.Now, o.CertTTL = now, 10*24*time.Hour })
	m := newMirror(t, a)
	m.run = proxy.RunWithClock(now, 50*time.Millisecond)
	m.putKey(fleettest.NewKey(t))
	m.start()
	m.expectReloads(1)
	old := m.pair().Leaf

	ahead.Store(int64(6 * 24 * time.Hour))
	m.expectReloads(2)
	renewed := m.pair().Leaf
	assert.True(t, renewed.NotAfter.After(old.NotAfter))
	assert.True(t, ca.SameKey(old.PublicKey, renewed.PublicKey))
	assert.Empty(t, m.keptAside())
}
