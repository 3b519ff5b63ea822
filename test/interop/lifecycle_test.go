//go:build interop && linux

package interop

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Every step here is one of docs/rotation.md.
func TestAgentsOutliveExtensionAndRotation(t *testing.T) {
	t.Parallel()
	need(t, "puppet")
	need(t, "puppetserver")
	f := startFleet(t, "--key-type", "rsa-2048")
	rootKey := filepath.Join(t.TempDir(), "root-key.pem")
	require.NoError(t, os.Rename(filepath.Join(f.authority.dir, "root-key.pem"), rootKey))
	compiler := newPuppetServer(t, "c1.example.test")
	// With no reload command, one JVM serves throughout, and the ssldir is mirrored all the same.
	front := f.addFrontend(t, compiler.name, "--puppet-ssldir", compiler.path("ssl"), "--puppet-upstream", "http://"+loopback(compiler.port))
	compiler.startAsCompiler(t, true)
	fingerprint := f.cli(t, "ca", "fingerprint").ok(t)
	web := f.enrolAgent(t, newAgent(t, "web1.example.test", front.port, shortKey).withRole(t, "web"))

	f.cli(t, "ca", "extend", "--root-key", rootKey, "--ttl", "25y").ok(t)
	web.appliesCatalog(t, "web")
	f.refreshTrust(t, front, web)
	web.appliesCatalog(t, "web")
	pinned := "ca_fingerprint = " + strings.TrimSpace(f.cli(t, "ca", "fingerprint", "--bundle").ok(t))
	db := f.enrolAgent(t, newAgent(t, "db1.example.test", front.port, shortKey, pinned).withRole(t, "db"))

	f.publishThroughOpenSSL(t, rootKey)
	db.appliesCatalog(t, "db")
	f.refreshTrust(t, front, web)
	web.appliesCatalog(t, "web")
	waitFor(t, "the frontend to have the bundle", func() bool { return len(f.showCA(t).Behind) == 0 }, front.daemon)

	f.cli(t, "ca", "rotate", "activate", "--allow-unknown").ok(t)
	newIssuer := parseCertificate(t, readFile(t, f.authority.bundle))
	waitFor(t, "all but the agents to move", func() bool {
		left := f.showCA(t).Dependents
		return len(left) == 1 && slices.Equal(left[0].Names, []string{db.name, web.name}) &&
			parseCertificate(t, readFile(t, compiler.path("ssl/certs/"+compiler.name+".pem"))).CheckSignatureFrom(newIssuer) == nil
	}, front.daemon)
	web.appliesCatalog(t, "web")
	// This agent was left out of the refresh, which shows that the step is needed, and mends it late.
	db.isRefused(t, "CRL")
	f.refreshTrust(t, front, db)
	db.appliesCatalog(t, "db")

	f.cli(t, "ca", "rotate", "retire").fails(t, db.name)
	f.cli(t, "clean", "--kind", "puppet", web.name, db.name).ok(t)
	web.puppet(t, "ssl", "clean").ok(t)
	f.enrolAgent(t, web)
	require.NoError(t, web.certificate(t).CheckSignatureFrom(newIssuer))
	f.cli(t, "ca", "rotate", "retire", "--root-key", rootKey).ok(t)
	web.appliesCatalog(t, "web")
	f.refreshTrust(t, front, web)
	web.appliesCatalog(t, "web")
	opensslVerify(t, web.certificateFile(), front).ok(t)
	assert.Equal(t, fingerprint, f.cli(t, "ca", "fingerprint").ok(t))
}

// refreshTrust gives an agent the authority's ca.pem, and has it fetch the CRLs again.
func (f *fleet) refreshTrust(t *testing.T, front *server, a *agent) {
	t.Helper()
	bundle := readFile(t, f.authority.bundle)
	waitFor(t, "the frontend to serve the bundle", func() bool { return front.get(t, bundlePath) == bundle }, front.daemon)
	writeFile(t, a.dir, "ssl/certs/ca.pem", bundle)
	require.NoError(t, os.Remove(a.ssl("crl.pem")))
}

func (f *fleet) publishThroughOpenSSL(t *testing.T, rootKey string) {
	t.Helper()
	dir := t.TempDir()
	csr, issuer := filepath.Join(dir, "issuer.csr"), filepath.Join(dir, "issuer.pem")
	bundle := readFile(t, f.authority.bundle)
	root := writeFile(t, dir, "root.pem", bundle[strings.LastIndex(bundle, "-----BEGIN"):])
	f.cli(t, "ca", "rotate", "publish", "--csr", csr).ok(t)
	run(t, "openssl", "x509", "-req", "-in", csr, "-CA", root, "-CAkey", rootKey, "-copy_extensions", "copyall", "-days", "5475", "-out", issuer).ok(t)
	f.cli(t, "ca", "rotate", "publish", "--chain", issuer).ok(t)
}

type shownCA struct {
	Behind     []struct{ Name string } `json:"frontends_behind"`
	Dependents []struct{ Names []string }
}

func (f *fleet) showCA(t *testing.T) (shown shownCA) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(f.cli(t, "ca", "show", "--json").ok(t)), &shown))
	return shown
}
