//go:build interop && linux

package interop

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPuppetAgentEnrolsThroughAFrontend(t *testing.T) {
	t.Parallel()
	need(t, "puppet")
	f := startFleet(t)
	near, far := f.addFrontend(t, "a.example.test"), f.addFrontend(t, "b.example.test")
	web := newAgent(t, "web1.example.test", near.port)

	web.bootstrap(t).fails(t, "Couldn't fetch certificate from CA server")
	waiting := f.list(t)
	require.Len(t, waiting, 1)
	assert.Equal(t, row{web.name, "puppet", "requested", waiting[0].Fingerprint}, waiting[0])
	// The admin holds the listing against what the agent shows.
	assert.Contains(t, web.puppet(t, "agent", "--fingerprint").ok(t), "(SHA256) "+waiting[0].Fingerprint+"\n")

	f.cli(t, "sign", web.name, "--fingerprint", waiting[0].Fingerprint).ok(t)
	web.bootstrap(t).ok(t)
	web.puppet(t, "ssl", "verify").ok(t)
	opensslVerify(t, web.certificateFile(), far).ok(t)
	certificate := readFile(t, web.certificateFile())
	assert.Equal(t, certificate, far.get(t, certificatePath+web.name))

	f.cli(t, "revoke", web.name).ok(t)
	waitFor(t, "both CRLs to list the agent", func() bool { return near.revokes(t, certificate) && far.revokes(t, certificate) })
	opensslVerify(t, web.certificateFile(), far).fails(t, "certificate revoked")
	// Puppet 7 fetches a CRL only when it has none.
	require.NoError(t, os.Remove(web.ssl("crl.pem")))
	web.bootstrap(t).fails(t, "is revoked")
}
