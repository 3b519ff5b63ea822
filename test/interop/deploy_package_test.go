//go:build interop && linux && amd64

package interop

import (
	"cmp"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDeployPackagesInstallRunAndLeaveTheCA(t *testing.T) {
	for _, manager := range []struct{ format, program, install, reinstall, remove string }{
		{"deb", "dpkg", "apt-get install -y", "apt-get install -y --reinstall", "apt-get purge -y fleetpki"},
		// The machine's libraries came from dpkg, so rpm's database does not list them.
		{"rpm", "rpm", "rpm --install --nodeps", "rpm --upgrade --replacepkgs --nodeps", "rpm --erase fleetpki"},
	} {
		t.Run(manager.format, func(t *testing.T) {
			needMachines(t)
			needPrograms(t, manager.program, "openssl", "curl")
			m, file := bootMachine(t, "ca.example.test"), "/srv/fleetpki."+manager.format
			m.upload(t, builtPackage(t, manager.format), file)
			m.sh(t, "%s %s", manager.install, file)
			assert.Equal(t, "inactive\n", m.run(t, "systemctl", "is-active", "fleetpki-authority").stdout)
			assert.Empty(t, m.sh(t, "ls -A /var/lib/fleetpki"))

			m.upload(t, "testdata/main-job", "/srv/main-job")
			m.sh(t, "useradd --create-home alice; runuser --login alice --command 'sh /srv/main-job'")

			m.sh(t, `echo 'log-format: json' >>/etc/fleetpki/authority.yaml
				fleetpki init --key-type ec-p256; systemctl enable --now fleetpki-authority
				fleetpki token create --role frontend --name master1.example.test >/etc/fleetpki/frontend.token
				printf 'authority: localhost:8141\nlisten: ":8142"\n' >>/etc/fleetpki/frontend.yaml
				systemctl enable --now fleetpki-frontend; fleetpki doctor --wait 5m`)
			const process = "systemctl show --value -p MainPID fleetpki-authority"
			before := m.sh(t, process)
			assert.Equal(t, "fleetpki\n", m.sh(t, "stat -c %%U /proc/%s", before))

			m.sh(t, "%s %s; fleetpki status", manager.reinstall, file)
			assert.Equal(t, before, m.sh(t, process), "an upgrade restarts nothing")
			assert.Contains(t, m.read(t, "/etc/fleetpki/authority.yaml"), "\nlog-format: json")

			m.sh(t, "%s; test ! -e /usr/bin/fleetpki; test -s /var/lib/fleetpki/root-key.pem", manager.remove)
			assert.Equal(t, "inactive\ninactive\n", m.run(t, "systemctl", "is-active", "fleetpki-authority", "fleetpki-frontend").stdout)
		})
	}
}

// Unlike a build in a clone, this takes only what Go puts into a module, and refuses a go.mod that replaces anything.
func TestDeployByGoInstallFromAGitURL(t *testing.T) {
	needMachines(t)
	needPrograms(t, "git")
	origin, err := filepath.Abs(checkout)
	require.NoError(t, err)
	ask := func(program string, args ...string) string { return strings.TrimSpace(run(t, program, args...).ok(t)) }
	module, commit, bin := ask("go", "list", "-m"), ask("git", "rev-parse", "HEAD"), publicDir(t)

	// Git is sent to the checkout for this module, and the others come from the download cache.
	run(t, "env", "-C", bin, "GOBIN="+bin, "GOMODCACHE="+t.TempDir(), "GOPRIVATE="+module, "GONOPROXY="+module, "GOSUMDB=off",
		"GOPROXY=file://"+ask("go", "env", "GOMODCACHE")+"/cache/download",
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://"+origin+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+module,
		"go", "install", "-modcacherw", module+"/cmd/fleetpki@"+commit).ok(t)
	assert.Contains(t, ask(bin+"/fleetpki", "version"), cmp.Or(ask("git", "tag", "--points-at", commit), commit[:12]))
	doMainJob(t, bin+"/fleetpki", false)
}
