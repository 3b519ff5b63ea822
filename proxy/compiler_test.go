package proxy_test

import (
	"context"
	"io"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/proxy"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// newPuppetFrontend is named c1, and has no Salt master.
func newPuppetFrontend(t *testing.T, a *fleettest.Authority) *frontend {
	t.Helper()
	return newNamedPuppetFrontend(t, a, "c1")
}

func newNamedPuppetFrontend(t *testing.T, a *fleettest.Authority, name string) *frontend {
	t.Helper()
	f := newFrontend(t, a, name)
	f.config.SaltPKIDir, f.config.SaltCacheDir, f.config.SaltMasterID = "", "", ""
	return f
}

// awaitInForce waits as `revoke --wait` does.
func (f *frontend) awaitInForce(revision uint64) {
	f.t.Helper()
	ctx, cancel := context.WithTimeout(f.t.Context(), patience)
	defer cancel()
	stream, err := f.authority.Admin.Await(ctx, &pb.AwaitRequest{Revision: revision})
	for err == nil {
		_, err = stream.Recv()
	}
	require.ErrorIs(f.t, err, io.EOF)
}

func (f *frontend) awaitNoProblem() {
	f.t.Helper()
	eventually(f.t, "the report has no problem", func() bool {
		report, _ := f.report()
		return report != nil && len(report.GetProblems()) == 0
	})
}

// awaitFinding checks the level of a finding, and that its fix has the words that the test goes on to follow.
func (f *frontend) awaitFinding(code string, level pb.Level, fix string) {
	f.t.Helper()
	var found *pb.HealthFinding
	eventually(f.t, "the report has "+code, func() bool {
		report, _ := f.report()
		for _, problem := range report.GetProblems() {
			if found = problem.GetFinding(); found.GetCode() == code {
				return true
			}
		}
		return false
	})
	assert.Equal(f.t, level, found.GetLevel(), code)
	assert.Contains(f.t, found.GetFix(), fix, code)
}

func TestMistakesAboutTheCompilerSpendNoToken(t *testing.T) {
	t.Parallel()
	f, file := newPuppetFrontend(t, fleettest.StartAuthority(t)), filepath.Join(t.TempDir(), "file")
	writeFile(t, file, "")
	good := f.config
	for want, mistake := range map[string]func(*proxy.Config){
		"is not a URL":              func(c *proxy.Config) { c.PuppetUpstream = "127.0.0.1:18140" },
		"must not hold credentials": func(c *proxy.Config) { c.PuppetUpstream = "http://me:hunter2@127.0.0.1" },
		"as --puppet-ssldir":        func(c *proxy.Config) { c.PuppetSSLDir = file },
		"names no user":             func(c *proxy.Config) { c.PuppetSSLDir, c.PuppetOwner = t.TempDir(), "no such user" },
		"pass --puppet-ssldir":      func(c *proxy.Config) { c.PuppetReload = "true" },
		"pass --puppet-reload":      func(c *proxy.Config) { c.PuppetReloadOnCRL = true },
		"ends TLS itself":           func(c *proxy.Config) { c.PuppetProbe = "127.0.0.1:1" },
		"must be the HOST:PORT":     func(c *proxy.Config) { c.PuppetSSLDir, c.PuppetProbe = t.TempDir(), "https://c1:8140" },
	} {
		mistake(&f.config)
		err := f.try()
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "hunter2")
		f.config = good
	}
	f.start()
}
