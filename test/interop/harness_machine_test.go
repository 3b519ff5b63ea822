//go:build interop && linux

package interop

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

const (
	deployVariable   = "FLEETPKI_INTEROP_DEPLOY"
	packagesVariable = "FLEETPKI_INTEROP_PACKAGES"
)

// needMachines ends a test that would boot machines, unless that is wanted and can be done safely.
func needMachines(t *testing.T) {
	t.Helper()
	switch {
	case os.Getenv(deployVariable) != "1":
		skipLoudly(t, "it takes minutes; run `make deployments`")
	case os.Geteuid() != 0 || !isolated():
		t.Fatal("booting a machine needs root, and a network namespace that has only loopback")
	}
	for _, program := range []string{"systemd-nspawn", "setpriv", "unshare", "nsenter"} {
		_, err := exec.LookPath(program)
		require.NoError(t, err, "install systemd-container and util-linux")
	}
}

// builtPackage returns the path of this checkout's package in a format, deb or rpm.
func builtPackage(t *testing.T, format string) string {
	t.Helper()
	dist := os.Getenv(packagesVariable)
	if dist == "" {
		dist = t.TempDir()
		run(t, "make", "-C", "../..", "dist", "PLATFORMS=", "FORMATS="+format, "DIST="+dist).ok(t)
	}
	found, err := filepath.Glob(dist + "/*." + format)
	require.NoError(t, err)
	require.Len(t, found, 1, "packages in %s", dist)
	return found[0]
}

// machine is a container that runs systemd. It has the programs that are installed here, but
// no service is enabled, and whatever it writes is gone with the test. All machines share the
// tests' loopback, so two that serve the same port must each listen on an address of their own.
type machine struct {
	*daemon
	init string // the pid of its systemd
	root *os.Root
}

// bootMachine returns once systemd is up. Each of hosts is a line for /etc/hosts. A failed
// test shows the machine's journal.
func bootMachine(t *testing.T, name string, hosts ...string) *machine {
	t.Helper()
	needMachines(t)
	dir := t.TempDir()
	writeFile(t, dir, "hosts", strings.Join(append(hosts, "127.0.0.1 localhost", "127.0.0.1 "+name, ""), "\n"))
	writeFile(t, dir, "facter.conf", facterSetting+"\n")
	group := newControlGroup(t)
	m := &machine{daemon: startDaemon(t, "machine "+name, "sh", "testdata/boot-machine", name, dir, group)}

	waitFor(t, name+" to boot", func() bool {
		pids, _ := os.ReadFile(group + "/payload/init.scope/cgroup.procs")
		m.init, _, _ = strings.Cut(string(pids), "\n")
		return m.init != "" && exists("/proc/"+m.init+"/root/run/systemd/private")
	}, m.daemon)
	var err error
	m.root, err = os.OpenRoot("/proc/" + m.init + "/root")
	require.NoError(t, err)
	t.Cleanup(func() {
		m.root.Close()
		if t.Failed() {
			journal, _ := exec.Command("journalctl", "--directory", dir+"/journal", "--no-pager", "--lines", "150").CombinedOutput()
			t.Logf("journal of %s:\n%s", name, journal)
		}
	})
	// A unit that cannot work in a container makes the state "degraded", which is no failure here.
	require.Regexp(t, "running|degraded", m.run(t, "systemctl", "is-system-running", "--wait").stdout)
	return m
}

// newControlGroup makes a group below this process's own, which systemd needs to itself.
// Whatever is still in it when the test ends is killed.
func newControlGroup(t *testing.T) string {
	t.Helper()
	mount := "/sys/fs/cgroup"
	if exists(mount + "/unified") {
		mount += "/unified"
	}
	_, own, _ := strings.Cut(readFile(t, "/proc/self/cgroup"), "0::")
	group, err := os.MkdirTemp(filepath.Join(mount, strings.TrimSpace(own)), "fleetpki-test") //nolint:usetesting // It is a control group.
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, os.WriteFile(group+"/cgroup.kill", []byte("1"), 0))
		waitFor(t, "a machine's processes to end", func() bool { return removeControlGroup(group) == nil })
	})
	return group
}

// removeControlGroup removes only directories, since the kernel's files in them cannot be unlinked.
func removeControlGroup(group string) error {
	entries, _ := os.ReadDir(group)
	for _, entry := range entries {
		if entry.IsDir() {
			_ = removeControlGroup(filepath.Join(group, entry.Name()))
		}
	}
	return syscall.Rmdir(group)
}

// run runs a program on the machine, as root with a login's environment.
func (m *machine) run(t *testing.T, program string, args ...string) result {
	t.Helper()
	return run(t, "nsenter", append([]string{
		"--target", m.init, "--mount", "--uts", "--ipc", "--pid", "--cgroup", "--root", "--wd",
		"env", "-i", "HOME=/root", "LANG=C.UTF-8", "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", program,
	}, args...)...)
}

// sh runs a script that must succeed, and returns its output.
func (m *machine) sh(t *testing.T, format string, args ...any) string {
	t.Helper()
	return m.run(t, "sh", "-ec", fmt.Sprintf(format, args...)).ok(t)
}

// write makes a file on the machine, and the directories above it.
func (m *machine) write(t *testing.T, path, text string, mode fs.FileMode) {
	t.Helper()
	path = strings.TrimPrefix(path, "/")
	require.NoError(t, m.root.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, m.root.WriteFile(path, []byte(text), mode))
}

func (m *machine) read(t *testing.T, path string) string {
	t.Helper()
	return m.run(t, "cat", path).ok(t)
}

// upload copies a file or a directory to the machine, where any user can read it.
func (m *machine) upload(t *testing.T, from, to string) {
	t.Helper()
	require.NoError(t, filepath.WalkDir(from, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			m.write(t, to+strings.TrimPrefix(path, from), readFile(t, path), 0o644)
		}
		return err
	}))
}

func TestDeployMachineRunsTheUnitsAndLeavesNothingHere(t *testing.T) {
	m := bootMachine(t, "ca.example.test")
	m.upload(t, builtPackage(t, "deb"), "/root/fleetpki.deb")
	m.sh(t, "dpkg -i /root/fleetpki.deb; fleetpki init --key-type ec-p256; systemctl start fleetpki-authority; fleetpki status")
	require.Equal(t, "fleetpki\n", m.sh(t, "stat -c %%U /proc/$(systemctl show --value -p MainPID fleetpki-authority)"))
	require.NoFileExists(t, "/root/fleetpki.deb")
}
