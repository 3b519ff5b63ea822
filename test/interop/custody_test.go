//go:build interop && linux

package interop

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/test/support/manualtest"
)

const (
	softHSMModule = "/usr/lib/softhsm/libsofthsm2.so"
	tokenURI      = "pkcs11:module-path=" + softHSMModule + ";token=fleet"
	tokenPIN      = "pin-of-the-test"
)

// newToken makes a SoftHSM token for this test alone, and returns its URI with a pin-source.
func newToken(t *testing.T) string {
	t.Helper()
	need(t, "softhsm")
	dir := t.TempDir()
	t.Setenv("SOFTHSM2_CONF", writeFile(t, dir, "softhsm2.conf", "directories.tokendir = "+t.TempDir()+"\n"))
	run(t, "softhsm2-util", "--init-token", "--free", "--label", "fleet", "--pin", tokenPIN, "--so-pin", "officer").ok(t)
	return tokenURI + "?pin-source=" + writeFile(t, dir, "pin", tokenPIN+"\r\n")
}

// assertNoSigningSecret allows only the keys of the local admin and of the listeners.
func assertNoSigningSecret(t *testing.T, dir string) {
	t.Helper()
	for path := range digests(t, dir) {
		text := readFile(t, filepath.Join(dir, path))
		isPeerKey := path == "admin/key.pem" || filepath.Dir(path) == "tls"
		assert.Equal(t, isPeerKey, strings.Contains(text, "PRIVATE KEY"), path)
		assert.Zero(t, strings.Count(text, tokenPIN), path)
	}
}

func TestPuppetCAContractWithTheKeyInAToken(t *testing.T) {
	script, ok := outsideCheck(t, "puppet-ca")
	if !ok {
		skipLoudly(t, checksVariable+" is not set")
	}
	dir := filepath.Join(t.TempDir(), "authority")
	fleetpki(t, dir, "init", "--kms", newToken(t), "--key-type", "rsa-2048").ok(t)
	a := serveFleet(t, dir, "--allow-alt-names", "--request-rate", "0").authority
	t.Log(strings.TrimSpace(run(t, script, "--puppet8", "--legacy", "--url", fmt.Sprintf("https://localhost:%d", a.port), "--ca", a.bundle,
		"--cert", filepath.Join(dir, "admin", "cert.pem"), "--key", filepath.Join(dir, "admin", "key.pem")).ok(t)))
	assertNoSigningSecret(t, dir)
}

func TestTheTokenGuide(t *testing.T) {
	_, pinFile, _ := strings.Cut(newToken(t), "pin-source=")
	script, err := manualtest.Script(checkout+"/docs/key-custody.md", "init --kms")
	require.NoError(t, err)
	initLine, serveLine, _ := strings.Cut(script, "\n")
	require.Equal(t, "fleetpki serve", serveLine)
	dir := filepath.Join(t.TempDir(), "authority")
	initLine = strings.Replace(strings.TrimPrefix(initLine, "fleetpki"), "/etc/fleetpki/pin", pinFile, 1)
	run(t, "sh", "-ec", `"$0"`+initLine+` --dir "$1" --key-type ec-p256`, os.Getenv(binaryVariable), dir).ok(t)
	f := serveFleet(t, dir)
	f.authority.submit(t, "web1")
	f.cli(t, "sign", "web1").ok(t)
	assertNoSigningSecret(t, dir)
}

func TestTokenKeepsItsKeysAndItsPIN(t *testing.T) {
	newToken(t)
	withPIN := tokenURI + "?pin-value=" + tokenPIN
	f := startFleet(t, "--kms", withPIN, "--key-type", "ec-p384", "--autosign", "true", "--request-rate", "0")
	dir := f.authority.dir

	var hosts sync.WaitGroup
	for i := range 32 {
		hosts.Go(func() { f.authority.submit(t, fmt.Sprintf("web%d", i)) })
	}
	hosts.Wait()
	for i := range 32 {
		cert := writeFile(t, t.TempDir(), "cert.pem", f.authority.get(t, fmt.Sprintf("%sweb%d", certificatePath, i)))
		run(t, "openssl", "verify", "-CAfile", f.authority.bundle, cert).ok(t)
	}
	signSaltMaster(t, f)
	f.cli(t, "export", "puppet", filepath.Join(t.TempDir(), "out")).fails(t, "cannot leave")
	f.authority.stop(t)
	assertNoSigningSecret(t, dir)

	serve := []string{"serve", "--listen", loopback(0), "--grpc-listen", loopback(0)}
	fleetpki(t, dir, serve...).fails(t, "FLEETPKI_KMS_PIN")
	wrong := fleetpki(t, dir, append(serve, "--kms", withPIN+"x")...)
	wrong.fails(t, "the PIN is wrong")
	assert.NotContains(t, wrong.stdout+wrong.stderr, tokenPIN)
	assert.Equal(t, 1, wrong.code)
	supervised := run(t, "env", slices.Concat([]string{"NOTIFY_SOCKET=" + dir + "/notify", os.Getenv(binaryVariable)}, serve, []string{"--dir", dir, "--kms", withPIN + "x"})...)
	assert.Equal(t, 2, supervised.code, "the unit must not try the PIN again")
	assert.Contains(t, supervised.stderr, "the PIN is wrong")
	f.authority.start(t)
	f.cli(t, "revoke", "web1").ok(t)

	t.Run("no key can be extracted", func(t *testing.T) {
		need(t, "opensc")
		keys := run(t, "pkcs11-tool", "--module", softHSMModule, "--token-label", "fleet", "--pin", tokenPIN, "--list-objects", "--type", "privkey").ok(t)
		assert.Equal(t, 4, strings.Count(keys, "Private Key Object"), keys)
		assert.Equal(t, 4, strings.Count(keys, "never extractable"), keys)
	})
}

func TestATokenThatWasAwayIsLoggedIntoAgain(t *testing.T) {
	metrics := loopback(freePort(t))
	f := startFleet(t, "--kms", newToken(t), "--key-type", "ec-p256", "--metrics-listen", metrics)
	f.authority.submit(t, "web1")
	f.cli(t, "sign", "web1").ok(t)
	ready := func() bool { return run(t, "curl", "-sf", "--noproxy", "*", "http://"+metrics+"/readyz").code == 0 }

	tokens := strings.TrimSpace(strings.TrimPrefix(readFile(t, os.Getenv("SOFTHSM2_CONF")), "directories.tokendir ="))
	require.NoError(t, os.Rename(tokens, tokens+".away"))
	waitFor(t, "the authority to be unready", func() bool { return !ready() }, f.authority.daemon)
	assert.Contains(t, f.cli(t, "doctor").stdout, "authority-token")
	f.cli(t, "revoke", "web1").fails(t, "cannot use its signing key")

	require.NoError(t, os.Rename(tokens+".away", tokens))
	waitFor(t, "the authority to be ready", ready, f.authority.daemon)
	f.cli(t, "revoke", "web1").ok(t)
	f.cli(t, "doctor").ok(t)
}

// signSaltMaster has the master_sign key made, used and replaced.
func signSaltMaster(t *testing.T, f *fleet) {
	t.Helper()
	pki, dir := t.TempDir(), t.TempDir()
	for _, name := range []string{"minions", "minions_pre", "minions_denied", "minions_rejected"} {
		require.NoError(t, os.Mkdir(filepath.Join(pki, name), 0o700))
	}
	openssl(t, pki, "genrsa -out @master.pem 2048")
	openssl(t, pki, "rsa -in @master.pem -pubout -out @master.pub")
	token := f.cli(t, "token", "create", "--role", "frontend", "--name", "salt1", "--alt-name", "localhost", "--salt-master").ok(t)
	frontend := &server{name: "salt1", dir: filepath.Join(dir, "frontend"), port: freePort(t), bundle: f.authority.bundle, args: []string{
		"frontend", "--authority", f.grpc, "--token-file", writeFile(t, dir, "token", token), "--salt-pki-dir", pki, "--salt-cache-dir", t.TempDir(),
	}}
	frontend.start(t)
	waitFor(t, "the master's key to be signed", func() bool {
		return strings.Contains(f.cli(t, "master", "list", "--json").ok(t), `"signed":true`)
	}, frontend.daemon)
	f.cli(t, "master", "rotate-signing-key", "begin").ok(t)
	f.cli(t, "master", "rotate-signing-key", "activate", "--force").ok(t)
	next := f.cli(t, "master", "signing-key").ok(t)
	waitFor(t, "the new signature", func() bool {
		text, _ := os.ReadFile(filepath.Join(pki, "master_sign.pub"))
		return string(text) == next
	}, frontend.daemon)
}

// openssl runs a command in which @ stands for dir.
func openssl(t *testing.T, dir, line string) string {
	t.Helper()
	args := strings.Fields(line)
	for i := range args {
		args[i] = strings.ReplaceAll(args[i], "@", dir+"/")
	}
	return run(t, "openssl", args...).ok(t)
}

func TestOCSPWithTheKeyInAToken(t *testing.T) {
	direct, forwarded, dir := loopback(freePort(t)), loopback(freePort(t)), t.TempDir()
	f := startFleet(t, "--kms", newToken(t), "--key-type", "ec-p256", "--ocsp-listen", direct)
	frontend := f.addFrontend(t, "front1", "--ocsp-listen", forwarded)
	good := writeFile(t, dir, "good.pem", f.enrol(t, frontend, "good"))
	doomed := writeFile(t, dir, "doomed.pem", f.enrol(t, frontend, "doomed"))
	expect := func(status string, question ...string) {
		t.Helper()
		for _, url := range []string{
			"http://" + direct + "/ocsp", "http://" + forwarded + "/ocsp",
			fmt.Sprintf("https://localhost:%d/ocsp", f.authority.port), fmt.Sprintf("https://localhost:%d/ocsp", frontend.port),
		} {
			r := run(t, "openssl", slices.Concat([]string{"ocsp", "-issuer", f.authority.bundle, "-CAfile", f.authority.bundle, "-url", url}, question)...)
			assert.Contains(t, r.ok(t), question[1]+": "+status, r)
			assert.Contains(t, r.stderr, "Response verify OK", r)
		}
	}
	expect("good", "-cert", doomed)
	f.cli(t, "revoke", "doomed").ok(t)
	expect("revoked", "-cert", doomed)
	expect("good", "-cert", good)
	expect("unknown", "-serial", "0x1234")
}

func TestARotationMovesTheCAIntoAToken(t *testing.T) {
	uri := newToken(t)
	f := startFleet(t, "--key-type", "ec-p256")
	// A failure leaves nothing that would keep the authority from starting.
	f.cli(t, "ca", "rotate", "publish", "--kms", tokenURI).fails(t, "PIN is needed")
	assert.NoFileExists(t, filepath.Join(f.authority.dir, "keys", "token"))

	f.cli(t, "ca", "rotate", "publish", "--kms", uri).ok(t)
	f.cli(t, "ca", "rotate", "activate").ok(t)
	waitFor(t, "the old CA to be retired", func() bool {
		return strings.Contains(f.cli(t, "ca", "rotate", "retire").stdout, "Retired")
	}, f.authority.daemon)
	f.authority.stop(t)
	f.authority.start(t)
	opensslVerify(t, writeFile(t, t.TempDir(), "host.pem", f.enrol(t, f.authority, "web1")), f.authority).ok(t)
	f.cli(t, "export", "puppet", filepath.Join(t.TempDir(), "out")).fails(t, "cannot leave")
}

func TestExtendAndRotateWithTheKeysInAToken(t *testing.T) {
	f := startFleet(t, "--kms", newToken(t), "--key-type", "ec-p256")
	f.cli(t, "ca", "extend", "--ttl", "30y").ok(t)
	f.cli(t, "ca", "rotate", "publish").ok(t)
	f.cli(t, "ca", "rotate", "activate").ok(t)
	waitFor(t, "the old CA to be retired", func() bool {
		return strings.Contains(f.cli(t, "ca", "rotate", "retire").stdout, "Retired")
	}, f.authority.daemon)
	f.authority.stop(t)
	assertNoSigningSecret(t, f.authority.dir)

	f.authority.start(t)
	cert := writeFile(t, t.TempDir(), "cert.pem", f.enrol(t, f.authority, "web1"))
	run(t, "openssl", "verify", "-CAfile", f.authority.bundle, cert).ok(t)
	f.cli(t, "audit", "verify").ok(t)
}

func TestOpenSSLReadsKeysUnderAPassphrase(t *testing.T) {
	need(t, "puppet")
	dir, files := filepath.Join(t.TempDir(), "authority"), t.TempDir()
	passphrase := writeFile(t, files, "passphrase", "sésame ouvre-toi\n")
	fleetpki(t, dir, "init", "--key-type", "ec-p256").ok(t)
	fleetpki(t, dir, "passphrase", "--new-passphrase-file", passphrase).ok(t)
	signSaltMaster(t, serveFleet(t, dir, "--key-passphrase-file", passphrase))
	keys, err := filepath.Glob(filepath.Join(dir, "keys", "*"))
	require.NoError(t, err)
	require.Len(t, keys, 4, "the CA's, both master_sign keys and the check")
	for _, key := range append(keys, filepath.Join(dir, "root-key.pem")) {
		run(t, "openssl", "pkey", "-in", key, "-noout", "-passin", "file:"+passphrase).ok(t)
		assert.NotZero(t, run(t, "openssl", "pkey", "-in", key, "-noout", "-passin", "pass:other").code, key)
	}
}
