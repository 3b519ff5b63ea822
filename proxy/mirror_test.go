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

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/durable"
	"github.com/fleetpki/fleetpki/internal/fleettest"
	"github.com/fleetpki/fleetpki/internal/keyfile"
)

const (
	bundleFile = "certs/ca.pem"
	crlFile    = "crl.pem"
	certFile   = "certs/c1.pem"
	keyFile    = "private_keys/c1.pem"
)

// mirror is a frontend with an ssldir, whose reload command notes what it finds there.
type mirror struct {
	*frontend
	journal string
}

func newMirror(t *testing.T, a *fleettest.Authority) *mirror {
	t.Helper()
	m := &mirror{newPuppetFrontend(t, a), filepath.Join(t.TempDir(), "reloads")}
	m.config.PuppetSSLDir = filepath.Join(t.TempDir(), "puppet", "ssl")
	m.config.PuppetReload = fmt.Sprintf("{ cat %q %q; echo reloaded; } >> %q", m.ssl(certFile), m.ssl(keyFile), m.journal)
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

func (m *mirror) put(name string, text []byte) { writeFile(m.t, m.ssl(name), string(text)) }

func (m *mirror) putKey(key crypto.PrivateKey) {
	text, err := keyfile.Encode(key.(crypto.Signer))
	require.NoError(m.t, err)
	m.put(keyFile, text)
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
	m.config.PuppetUpstream = upstream.URL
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
	m.awaitProblem("is a copy of this CA")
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
	m.awaitProblem("CA service is still on")
	assert.Equal(t, []string{stray}, m.keptAside())
	m.expectReloads(1)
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
	m.awaitInForce(revoke(t, a, fleettest.Names("c1")))
	assert.Equal(t, m.currentCRLs(), m.text(crlFile))
	m.awaitProblem("fleetpki clean --kind puppet c1")
	assert.Equal(t, http.StatusServiceUnavailable, m.Get("/status/v1/simple").Status)

	m.stop()
	require.NoError(t, os.Remove(m.ssl(certFile)))
	clean(t, a, "c1")
	m.start()
	assert.False(t, ca.SameKey(old.PublicKey, m.pair().Leaf.PublicKey))
	assert.Contains(t, m.keptAside(), oldKey)
	m.expectReloads(2)
}

func TestANameThatIsTakenLeavesAStrayCompilerWhole(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	a.Enrol("c1")
	m := newMirror(t, a)
	stray := m.putStray()
	m.launch()
	m.awaitLog("certified for another key")
	m.awaitProblem("certified for another key")
	assert.Empty(t, m.ready)
	for name, text := range stray {
		assert.Equal(t, text, m.text(name), name)
	}
	report, _ := m.report()
	assert.Zero(t, report.GetCrlGeneration())

	clean(t, a, "c1")
	require.NoError(t, m.await())
	m.expectReloads(1)
	m.awaitNoProblem()
}

func TestAReloadIsOwedUntilOneSucceeds(t *testing.T) {
	t.Parallel()
	m, started := newMirror(t, fleettest.StartAuthority(t)), filepath.Join(t.TempDir(), "started")
	m.putKey(fleettest.NewKey(t))
	reload := m.config.PuppetReload
	m.config.PuppetReload = ""
	m.start()
	m.awaitProblem("a reload of the compiler is due")
	m.awaitLog("a reload of the compiler is due")
	m.stop()

	m.config.PuppetReload = fmt.Sprintf("test -e %q || { echo not running; exit 3; }; %s", started, reload)
	m.start()
	m.awaitProblem("exit status 3: not running")
	writeFile(t, started, "")
	m.expectReloads(1)
	m.awaitNoProblem()
}

func TestAStuckReloadHoldsNoCRLBack(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	m := newMirror(t, a)
	m.putKey(fleettest.NewKey(t))
	m.config.PuppetReload = "sleep 600"
	m.start()
	a.Enrol("web1")
	m.awaitInForce(revoke(t, a, fleettest.Names("web1")))
	assert.Equal(t, m.currentCRLs(), m.text(crlFile))
}

func TestAWebServerIsReloadedBeforeACRLCounts(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	m, loaded := newMirror(t, a), filepath.Join(t.TempDir(), "loaded")
	m.putKey(fleettest.NewKey(t))
	m.config.PuppetReload, m.config.PuppetReloadOnCRL = fmt.Sprintf("cp %q %q", m.ssl(crlFile), loaded), true
	m.start()
	m.awaitInForce(0)
	a.Enrol("web1")
	m.awaitInForce(revoke(t, a, fleettest.Names("web1")))
	assert.Equal(t, m.currentCRLs(), readFile(t, loaded))
}

func TestTheCompilersCertificateIsRenewed(t *testing.T) {
	t.Parallel()
	var ahead atomic.Int64
	now := func() time.Time { return time.Now().Add(time.Duration(ahead.Load())) }
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.Now, o.CertTTL = now, 10*24*time.Hour })
	m := newMirror(t, a)
	m.config = m.config.WithClock(now, 50*time.Millisecond)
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
