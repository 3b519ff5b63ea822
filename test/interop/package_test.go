//go:build interop && linux && amd64

package interop

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	checkout = "../.."
	nobody   = 65534
)

func needPrograms(t *testing.T, names ...string) {
	t.Helper()
	for _, name := range names {
		if _, err := exec.LookPath(name); err != nil {
			skipLoudly(t, name+" is missing")
		}
	}
}

// publicDir is outside the checkout, and any user may enter it.
func publicDir(t *testing.T) string {
	t.Helper()
	dir := shortTempDir(t)
	require.NoError(t, os.Chmod(dir, 0o755))
	return dir
}

func TestPackage(t *testing.T) {
	nfpm, err := exec.LookPath("nfpm")
	if err != nil {
		nfpm, err = filepath.Abs(checkout + "/.tools/nfpm")
		require.NoError(t, err)
	}
	needPrograms(t, "make", "git", "dpkg-deb", nfpm)
	dist, root := t.TempDir(), publicDir(t)
	run(t, "make", "-C", checkout, "dist", "PLATFORMS=", "DIST="+dist, "NFPM="+nfpm).ok(t)
	assert.Regexp(t, `(?m)\A(^fleetpki\S+\.(deb|rpm): OK\n){2}\z`, run(t, "env", "-C", dist, "LC_ALL=C", "sha256sum", "-c", "SHA256SUMS").ok(t))
	debs, err := filepath.Glob(dist + "/*.deb")
	require.NoError(t, err)
	run(t, "dpkg-deb", "-x", debs[0], root).ok(t)
	binary := root + "/usr/bin/fleetpki"

	t.Run("is this checkout, with PAM and cgo", func(t *testing.T) {
		checkVersion(t, binary, checkout)
		assert.Regexp(t, `(?s)-tags=pam\n.*CGO_ENABLED=1`, run(t, "go", "version", "-m", binary).ok(t))
	})
	t.Run("keeps settings and owns no data", func(t *testing.T) {
		assert.ElementsMatch(t, []string{"/etc/fleetpki/authority.yaml", "/etc/fleetpki/frontend.yaml"},
			strings.Fields(run(t, "dpkg-deb", "--info", debs[0], "conffiles").ok(t)))
		assert.NoDirExists(t, root+"/var")
		assert.FileExists(t, root+"/usr/share/doc/fleetpki/integrations/puppet/manifests/compiler.pp")
		assert.FileExists(t, root+"/usr/share/man/man1/fleetpki-serve.1.gz")
		assert.FileExists(t, root+"/usr/share/bash-completion/completions/fleetpki")
	})
	t.Run("has every file that its manual links to", func(t *testing.T) {
		top, _ := filepath.Glob(root + "/usr/share/doc/fleetpki/*.md")
		guides, _ := filepath.Glob(root + "/usr/share/doc/fleetpki/docs/*.md")
		require.NotEmpty(t, guides)
		for _, page := range append(top, guides...) {
			for _, link := range regexp.MustCompile(`]\(([^):#]+\.\w+)[#)]`).FindAllStringSubmatch(readFile(t, page), -1) {
				assert.FileExists(t, filepath.Join(filepath.Dir(page), link[1]), page)
			}
		}
	})
	t.Run("has units that systemd accepts", func(t *testing.T) {
		needPrograms(t, "systemd-analyze")
		args := []string{"verify", "--man=no", "--recursive-errors=no"}
		for _, name := range []string{"fleetpki-authority.service", "fleetpki-frontend.service"} {
			// systemd checks that the program exists, and the package is only unpacked.
			unit := strings.ReplaceAll(readFile(t, root+"/usr/lib/systemd/system/"+name), "=/usr/bin/fleetpki ", "="+binary+" ")
			args = append(args, writeFile(t, root, name, unit))
		}
		// An unknown key is only a warning to systemd.
		verified := run(t, "systemd-analyze", args...)
		assert.NotContains(t, verified.ok(t)+verified.stderr, "fleetpki-")
	})
	t.Run("does the main job", func(t *testing.T) { doMainJob(t, binary, false) })
	t.Run("serves a CA that root made", func(t *testing.T) {
		if os.Geteuid() != 0 {
			skipLoudly(t, "it needs root")
		}
		doMainJob(t, binary, true)
	})
}

func TestGoInstall(t *testing.T) {
	needPrograms(t, "git")
	origin, err := filepath.Abs(checkout)
	require.NoError(t, err)
	clone, bin := t.TempDir(), publicDir(t)
	run(t, "git", "clone", "--quiet", "file://"+origin, clone).ok(t)
	install := func() {
		run(t, "env", "GOBIN="+bin, "go", "-C", clone, "install", "-buildvcs=auto", "./cmd/fleetpki").ok(t)
		checkVersion(t, bin+"/fleetpki", clone)
	}
	install()
	doMainJob(t, bin+"/fleetpki", false)

	writeFile(t, clone, "README.md", "edited\n")
	install()
}

// checkVersion compares what a binary says with what Git says of its source.
func checkVersion(t *testing.T, binary, source string) {
	t.Helper()
	git := func(args ...string) string {
		return strings.TrimSpace(run(t, "git", append([]string{"-C", source}, args...)...).ok(t))
	}
	version, dirty := strings.CutSuffix(strings.Fields(run(t, binary, "version").ok(t))[1], "+dirty")
	assert.Equal(t, git("status", "--porcelain") != "", dirty, "whether it says +dirty")
	if !strings.HasSuffix(version, "-"+git("rev-parse", "HEAD")[:12]) {
		assert.Contains(t, strings.Fields(git("tag", "--points-at", "HEAD")), version, "neither the commit nor a tag of it")
	}
}

// doMainJob takes a host through request, signing and revocation at a frontend,
// as a user who is not root and has nothing but an empty home.
func doMainJob(t *testing.T, binary string, initAsRoot bool) {
	t.Helper()
	home, become := publicDir(t), ""
	dir := filepath.Join(home, "authority")
	require.NoError(t, os.Mkdir(dir, 0o700))
	if os.Geteuid() == 0 {
		needPrograms(t, "setpriv")
		require.NoError(t, os.Chown(home, nobody, nobody))
		require.NoError(t, os.Chown(dir, nobody, nobody))
		become = fmt.Sprintf("setpriv --reuid %d --regid %[1]d --clear-groups --pdeathsig keep", nobody)
	}
	asUser := writeFile(t, t.TempDir(), "fleetpki", fmt.Sprintf("#!/bin/sh\ncd %q && HOME=$PWD exec %s %q \"$@\"\n", home, become, binary))
	require.NoError(t, os.Chmod(asUser, 0o700))
	t.Setenv(binaryVariable, asUser)

	creator := asUser
	if initAsRoot {
		creator = binary
	}
	run(t, creator, "init", "--key-type", "ec-p256", "--dir", dir).ok(t)
	f := serveFleet(t, dir)
	token := writeFile(t, home, "token", f.cli(t, "token", "create", "--role", "frontend", "--name", "master1.example.test", "--alt-name", "localhost").ok(t))
	require.NoError(t, os.Chmod(token, 0o644))
	frontend := &server{
		name: "frontend", dir: filepath.Join(home, "frontend"), port: freePort(t), bundle: f.authority.bundle,
		args: []string{"frontend", "--authority", f.grpc, "--token-file", token},
	}
	frontend.start(t)

	const host = "web1.example.test"
	certificate := f.enrol(t, frontend, host)
	assert.False(t, frontend.revokes(t, certificate))
	f.cli(t, "revoke", host, "--wait").ok(t)
	assert.True(t, frontend.revokes(t, certificate))
	frontend.stop(t)
	f.authority.stop(t)
	assert.Empty(t, run(t, "find", home, "-uid", "0", "!", "-name", "token", "!", "-name", "root-key.pem").ok(t), "files of root")
	if initAsRoot {
		run(t, asUser, "passphrase", "--root-key", filepath.Join(dir, "root-key.pem"), "--remove").fails(t, "permission denied")
	}
}
