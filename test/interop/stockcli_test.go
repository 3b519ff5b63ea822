//go:build interop && linux

package interop

import (
	"net/http"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestStockCACommands(t *testing.T) {
	t.Parallel()
	need(t, "puppet")
	need(t, "puppetserver")
	const adminName = "admin.example.test"
	f := startFleet(t, "--puppet-admin", adminName)
	admin := newAgent(t, adminName, f.authority.port, shortKey)
	// Unlike the agent, the stock tool takes its directories from the file alone.
	config := filepath.Join(admin.dir, "puppet.conf")
	writeFile(t, admin.dir, "puppet.conf", readFile(t, config)+"confdir = "+admin.dir+"\ncadir = "+filepath.Join(admin.dir, "unused")+"\n")
	f.enrolAgent(t, admin)
	ca := func(args ...string) result { return puppetserverCA(t, config, args...) }
	for _, name := range []string{"web1", "web2", "web3"} {
		require.Equal(t, http.StatusOK, f.authority.submit(t, name).status)
	}

	waiting := ca("list").ok(t)
	for _, r := range f.list(t) {
		assert.Regexp(t, r.Name+` +\(SHA256\) +`+r.Fingerprint, waiting)
	}
	assert.NotContains(t, waiting, adminName)

	ca("sign", "--certname", "web1").ok(t)
	assert.Equal(t, map[string]string{adminName: "signed", "web1": "signed", "web2": "requested", "web3": "requested"}, f.states(t))
	ca("sign", "--all").ok(t)
	ca("sign", "--certname", "nobody").fails(t, "Could not find certificate request for nobody")
	web1, web2 := f.authority.get(t, certificatePath+"web1"), f.authority.get(t, certificatePath+"web2")

	ca("revoke", "--certname", "web1").ok(t)
	assert.True(t, f.authority.revokes(t, web1))
	assert.Regexp(t, `Revoked Certificates:\s+web1 `, ca("list", "--all").ok(t))

	ca("clean", "--certname", "web2").ok(t)
	assert.True(t, f.authority.revokes(t, web2))

	ca("generate", "--certname", "db1").ok(t)
	opensslVerify(t, admin.ssl("certs/db1.pem"), f.authority).ok(t)
	assert.Equal(t, map[string]string{adminName: "signed", "web1": "revoked", "web3": "signed", "db1": "signed"}, f.states(t))
}
