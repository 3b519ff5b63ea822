//go:build interop && linux

package interop

import (
	"encoding/pem"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOpenSSLAndJavaReadOurCRLs(t *testing.T) {
	t.Parallel()
	need(t, "puppet")
	need(t, "puppetserver")
	for _, keyType := range []string{"rsa-3072", "ec-p256"} {
		t.Run(keyType, func(t *testing.T) {
			f := startFleet(t, "--key-type", keyType)
			signers, roots := crlFiles(t, f.authority)
			for _, empty := range []string{signers, roots} {
				assert.Contains(t, opensslCRL(t, empty, f.authority), "No Revoked Certificates")
				assert.Contains(t, keytoolCRL(t, empty), "NO certificates have been revoked")
			}

			serial := parseCertificate(t, f.enrol(t, f.authority, "web1")).SerialNumber
			f.cli(t, "revoke", "web1").ok(t)
			signers, _ = crlFiles(t, f.authority)
			assert.Contains(t, opensslCRL(t, signers, f.authority), fmt.Sprintf("Serial Number: %X", serial.Bytes()))
			// Java prints a serial in groups of digits, with spaces or colons by version.
			assert.Contains(t, strings.NewReplacer(" ", "", ":", "").Replace(keytoolCRL(t, signers)), fmt.Sprintf("%x", serial))
		})
	}
}

// crlFiles splits the served CRLs, since OpenSSL reads only the first in a file.
func crlFiles(t *testing.T, s *server) (signers, roots string) {
	t.Helper()
	first, rest := pem.Decode([]byte(s.get(t, crlPath)))
	require.NotNil(t, first)
	dir := t.TempDir()
	return writeFile(t, dir, "signer.pem", string(pem.EncodeToMemory(first))), writeFile(t, dir, "root.pem", string(rest))
}

func opensslCRL(t *testing.T, file string, s *server) string {
	t.Helper()
	r := run(t, "openssl", "crl", "-in", file, "-CAfile", s.bundle, "-noout", "-text")
	assert.Contains(t, r.stderr, "verify OK", r)
	return r.ok(t)
}

func keytoolCRL(t *testing.T, file string) string {
	t.Helper()
	return run(t, "keytool", "-J-Duser.language=en", "-printcrl", "-file", file).ok(t)
}
