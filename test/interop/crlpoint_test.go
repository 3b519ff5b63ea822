//go:build interop && linux

package interop

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOpenSSLAndJavaFollowTheDistributionPoint(t *testing.T) {
	t.Parallel()
	needPrograms(t, "openssl", "java")
	dir, port := filepath.Join(t.TempDir(), "authority"), loopback(freePort(t))
	point, cadir := "http://"+port+"/ca.crl", "../../internal/offline/cadir/testdata/cadir-7"
	fleetpki(t, dir, "import", "puppet", cadir).ok(t)
	f := serveFleet(t, dir, "--ocsp-listen", port, "--crl-url", point, "--crl-ttl", "1h")
	var files []string
	enrol := func(names ...string) {
		for _, name := range names {
			files = append(files, writeFile(t, t.TempDir(), name, f.enrol(t, f.authority, name)))
		}
	}
	enrol("old-good", "old-revoked")
	f.cli(t, "ca", "rotate", "publish", "--root-key", cadir+"/root_key.pem").ok(t)
	f.cli(t, "ca", "rotate", "activate", "--force").ok(t)
	enrol("new-good", "new-revoked")
	f.cli(t, "revoke", "--yes", "old-revoked", "new-revoked").ok(t)

	for _, file := range files {
		r := run(t, "openssl", "verify", "-CAfile", f.authority.bundle, "-crl_check", "-crl_download", file)
		if strings.HasSuffix(file, "good") {
			r.ok(t)
		} else {
			r.fails(t, "certificate revoked")
		}
	}
	java := []string{"-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Dcom.sun.security.enableCRLDP=true", "testdata/Download.java", f.authority.bundle}
	assert.Equal(t, []string{"GOOD", "REVOKED", "GOOD", "REVOKED"}, strings.Fields(run(t, "java", append(java, files...)...).ok(t)))
	assert.Equal(t,
		run(t, "openssl", "x509", "-noout", "-issuer", "-in", files[2]).ok(t),
		run(t, "openssl", "crl", "-noout", "-issuer", "-in", point).ok(t), "the URL as it was written is that of the CA that signs")
	waitFor(t, "the authority to have fetched the URL", func() bool { return f.findings(t)["crl-url"].Check == "" })
}
