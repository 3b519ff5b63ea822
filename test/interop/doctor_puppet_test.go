//go:build interop && linux

package interop

import (
	"encoding/json"
	"encoding/pem"
	"fmt"
	"os"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/cli/doctor"
)

// puppetFaults runs the doctor on an agent of the server on a port.
func (a *agent) puppetFaults(t *testing.T, port int, authority *server) []doctor.Finding {
	t.Helper()
	r := fleetpki(t, t.TempDir(), "doctor", "puppet", "--json", "--timeout", "2m", "--ssldir", a.ssl(""),
		"--server", fmt.Sprint("localhost:", port), "--ca-server", fmt.Sprint("localhost:", authority.port))
	var findings []doctor.Finding
	require.NoError(t, json.Unmarshal([]byte(r.stdout), &findings), r)
	faults := slices.DeleteFunc(findings, func(f doctor.Finding) bool { return f.OK })
	require.Equal(t, min(len(faults), 1), r.code, r)
	return faults
}

// puppetFault checks that the doctor finds one fault alone, and returns it.
func (a *agent) puppetFault(t *testing.T, port int, authority *server, check string) doctor.Finding {
	t.Helper()
	faults := a.puppetFaults(t, port, authority)
	require.Len(t, faults, 1)
	require.Equal(t, check, faults[0].Check, faults[0])
	return faults[0]
}

func TestDoctorPuppetQuotesTheRealAgent(t *testing.T) {
	t.Parallel()
	need(t, "puppet")
	f := startFleet(t)
	web := newAgent(t, "web1.example.test", f.authority.port, shortKey)
	agrees := func(check string) doctor.Finding {
		t.Helper()
		fault := web.puppetFault(t, f.authority.port, f.authority, check)
		quote := regexp.MustCompile(`The agent says "([^"]+)"`).FindStringSubmatch(fault.Cause)
		require.NotNil(t, quote, fault)
		r := web.bootstrap(t)
		require.NotZero(t, r.code, r)
		assert.Contains(t, r.stdout+r.stderr, quote[1])
		return fault
	}
	cured := func() {
		t.Helper()
		web.bootstrap(t).ok(t)
		require.Empty(t, web.puppetFaults(t, f.authority.port, f.authority))
	}
	keepFirstBlock := func(name string) {
		block, _ := pem.Decode([]byte(readFile(t, web.ssl(name))))
		writeFile(t, web.ssl(""), name, string(pem.EncodeToMemory(block)))
	}

	web.puppet(t, "ssl", "submit_request").ok(t)
	fingerprint := regexp.MustCompile(`--fingerprint (\S+)`).FindStringSubmatch(agrees("enrolment").Fix)[1]
	f.cli(t, "sign", web.name, "--fingerprint", fingerprint).ok(t)
	cured()

	bundle := readFile(t, web.ssl("certs/ca.pem"))
	keepFirstBlock("certs/ca.pem")
	agrees("bundle")
	writeFile(t, web.ssl(""), "certs/ca.pem", bundle)

	keepFirstBlock("crl.pem")
	agrees("crl")
	require.NoError(t, os.Remove(web.ssl("crl.pem")))
	cured()

	// A rebuilt host makes a new key, and is handed the certificate of the old one.
	require.NoError(t, os.Remove(web.keyFile()))
	require.NoError(t, os.Remove(web.certificateFile()))
	web.bootstrap(t).fails(t, "does not match its private key")
	agrees("host-key")
	f.cli(t, "clean", "--kind", "puppet", web.name).ok(t)
	web.puppet(t, "ssl", "clean").ok(t)
	f.enrolAgent(t, web)
	require.Empty(t, web.puppetFaults(t, f.authority.port, f.authority))
}
