//go:build interop && linux

package interop

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const puppetModule = "../../integrations/puppet"

// moduleExample returns the manifest under a heading of the module's README.
func moduleExample(t *testing.T, heading string) string {
	t.Helper()
	found := regexp.MustCompile("(?s)\n## " + heading + "\n.*?```puppet\n(.*?)```").FindStringSubmatch(readFile(t, puppetModule+"/README.md"))
	require.NotNil(t, found, heading)
	return found[1]
}

// compileModule has Puppet compile a manifest, validate its resources and order them. No
// resource has the tag that it is told to apply, so this machine is not touched.
func compileModule(t *testing.T, program, manifest string) (r result, catalog string) {
	t.Helper()
	a := newAgent(t, "c1.example.test", 1, "strict = error", "strict_variables = true")
	a.program = program
	module, err := filepath.Abs(puppetModule)
	require.NoError(t, err)
	modules := t.TempDir()
	require.NoError(t, os.Symlink(module, modules+"/fleetpki"))
	// These are the facts of Puppet's own packages, whose layout the machines here do not have.
	writeFile(t, a.dir, "vardir/client_data/facts/"+a.name+".json",
		`{"name": "`+a.name+`", "values": {"kernel": "Linux", "aio_agent_version": "8.10.0", "clientcert": "`+a.name+`"}}`)
	r = a.puppet(t, "apply", "--noop", "--tags", "none", "--no-report", "--modulepath", modules,
		"--facts_terminus", "json", "--catalog_cache_terminus", "json", "--execute", manifest)
	text, _ := os.ReadFile(a.dir + "/vardir/client_data/catalog/" + a.name + ".json")
	return r, string(text)
}

func TestPuppetModuleCompiles(t *testing.T) {
	t.Parallel()
	need(t, "puppet")
	checkModuleCompiles(t, "puppet")
}

func TestPuppetModuleCompilesWithPuppet8(t *testing.T) {
	t.Parallel()
	checkModuleCompiles(t, needPuppet8(t))
}

func checkModuleCompiles(t *testing.T, program string) {
	t.Helper()
	for _, c := range []struct{ manifest, want string }{
		{moduleExample(t, "One machine"), `"/etc/puppetlabs/puppetserver/services.d/ca.cfg"`},
		{`class { 'fleetpki::renew': server => 'puppet:8140', on_change => 'echo "$A" 1%' }`, `\"--exec=echo \\\"$$A\\\" 1%%\"`},
	} {
		r, catalog := compileModule(t, program, c.manifest)
		r.ok(t)
		assert.NotContains(t, r.stderr, "/fleetpki/", "a warning about the module")
		assert.Contains(t, catalog, c.want)
	}

	r, _ := compileModule(t, program, `class { 'fleetpki::compiler': authorities => ['ca:8141'], token => 'in-the-clear' }`)
	r.fails(t, "Sensitive")
	assert.NotContains(t, r.stderr, "in-the-clear")
}
