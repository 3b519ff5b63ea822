//go:build interop && linux

package interop

import (
	"fmt"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestARealAgentRunsOnARenewalAndANewKey(t *testing.T) {
	need(t, "puppet")
	t.Parallel()
	f, compiler := startFleet(t, "--key-type", "ec-p256"), httptest.NewServer(standInCompiler())
	defer compiler.Close()
	frontend := f.addFrontend(t, "front.example.test", "--puppet-upstream", compiler.URL)
	a := f.enrolAgent(t, newAgent(t, "web1.example.test", frontend.port, shortKey))
	renew := func(flags ...string) result {
		return fleetpki(t, t.TempDir(), append([]string{"renew", "puppet", "--server", fmt.Sprint("localhost:", frontend.port), "--ssldir", a.ssl(""), "--name", a.name}, flags...)...)
	}
	modes, old := layout(t, a.ssl(""), a.name), writeFile(t, t.TempDir(), "old.pem", readFile(t, a.certificateFile()))

	assert.Contains(t, renew("--within", "10y").ok(t), "has a new certificate")
	assert.Contains(t, renew("--rekey").ok(t), "has a new key")
	assert.Equal(t, modes, layout(t, a.ssl(""), a.name))
	assert.Contains(t, run(t, "openssl", "pkey", "-in", a.keyFile(), "-noout", "-text_pub").ok(t), "(2048 bit)")
	assert.Contains(t, a.run(t).stdout, "SUCCESS, DN CN="+a.name)
	opensslVerify(t, a.certificateFile(), frontend).ok(t)
	assert.Contains(t, opensslVerify(t, old, frontend).String(), "certificate revoked")

	fleetpki(t, frontend.dir, "block", a.name).ok(t)
	renew("--rekey").fails(t, "is blocked")
}
