//go:build interop && linux

package interop

import (
	"cmp"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const puppet8Variable = "FLEETPKI_INTEROP_PUPPET8"

func TestPuppet8RenewsAndRefreshesThroughAFrontend(t *testing.T) {
	t.Parallel()
	program := needPuppet8(t)
	const day = 24 * time.Hour
	f := startFleet(t, "--renewal-ttl", "240h")
	front := f.addFrontend(t, "a.example.test")
	web := newAgent(t, "web1.example.test", front.port, "hostcert_renewal_interval = 1d", "crl_refresh_interval = 1h").withRole(t, "web")
	web.program = program
	f.enrolAgent(t, web)
	first, firstPEM := web.certificate(t), readFile(t, web.certificateFile())

	// An interval longer than any lifetime makes the renewal due.
	r := web.puppet(t, "ssl", "bootstrap", "--waitforcert", "0", "--hostcert_renewal_interval", "20y")
	r.ok(t)
	renewed := web.certificate(t)
	require.NotEqual(t, first.SerialNumber, renewed.SerialNumber, r)
	assert.Equal(t, first.RawSubjectPublicKeyInfo, renewed.RawSubjectPublicKeyInfo)
	assert.WithinDuration(t, time.Now().Add(10*day), renewed.NotAfter, time.Hour)
	assert.Regexp(t, `34380\.1\.1\.13: *\s+\.\.web\n`, run(t, "openssl", "x509", "-in", web.certificateFile(), "-noout", "-text").ok(t))
	assert.Equal(t, renewed.Raw, firstBlock(t, front.get(t, certificatePath+web.name)))
	web.puppet(t, "ssl", "verify").ok(t)

	// The agent takes the age of its CRL from the file.
	ageCRL := func() {
		require.NoError(t, os.Chtimes(web.ssl("crl.pem"), time.Time{}, time.Now().Add(-2*time.Hour)))
	}
	f.enrol(t, front, "old1")
	f.cli(t, "revoke", "old1", "--wait").ok(t)
	require.NotEqual(t, front.get(t, crlPath), readFile(t, web.ssl("crl.pem")))
	ageCRL()
	web.bootstrap(t).ok(t)
	assert.Equal(t, front.get(t, crlPath), readFile(t, web.ssl("crl.pem")))

	f.cli(t, "revoke", web.name, "--wait").ok(t)
	assert.True(t, front.revokes(t, firstPEM), "a revocation covers the certificate from before the renewal")
	ageCRL()
	web.bootstrap(t).fails(t, "is revoked")
}

// needPuppet8 returns the program to run. One that the variable names must do.
func needPuppet8(t *testing.T) string {
	t.Helper()
	named := os.Getenv(puppet8Variable)
	program := cmp.Or(named, "puppet")
	if _, err := exec.LookPath(program); err == nil {
		guardFacter(t, program)
		version := strings.TrimSpace(run(t, program, "--version").ok(t))
		major, _, _ := strings.Cut(version, ".")
		if n, err := strconv.Atoi(major); err == nil && n >= 8 {
			t.Logf("puppet: %s", version)
			return program
		}
	}
	require.Empty(t, named, "%s does not name Puppet 8 or later", puppet8Variable)
	skipLoudly(t, "Puppet 8 is neither on PATH nor named by "+puppet8Variable)
	return ""
}
