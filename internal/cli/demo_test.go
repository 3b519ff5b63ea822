//go:build unix

package cli

import (
	"bufio"
	"io"
	"net"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// runDemo runs the demo, and calls interrupt with its process id once hosts wait.
// It checks that no file and no server is left, and returns the output and exit status.
func runDemo(t *testing.T, interrupt func(pid int) error) (string, int) {
	t.Helper()
	temp := t.TempDir()
	demo := exec.Command("../../demo/demo.sh")
	demo.Env = append(os.Environ(), "TMPDIR="+temp, "GORACE=atexit_sleep_ms=0", "FLEETPKI_CONFIG=the-users-own.yaml")
	demo.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	pipe, err := demo.StdoutPipe()
	require.NoError(t, err)
	demo.Stderr = demo.Stdout
	require.NoError(t, demo.Start())

	var output strings.Builder
	for lines := bufio.NewScanner(io.TeeReader(pipe, &output)); lines.Scan(); {
		if interrupt != nil && lines.Text() == "$ fleetpki list" {
			require.NoError(t, interrupt(demo.Process.Pid))
		}
	}
	_ = demo.Wait()
	t.Log(output.String())

	left, err := os.ReadDir(temp)
	require.NoError(t, err)
	assert.Empty(t, left)
	servers := puppetAddress.FindAllStringSubmatch(output.String(), -1)
	assert.Len(t, servers, 3)
	for _, server := range servers {
		port, err := net.Listen("tcp", server[1])
		require.NoError(t, err, "a server still holds its port")
		require.NoError(t, port.Close())
	}
	return output.String(), demo.ProcessState.ExitCode()
}

func TestDemo(t *testing.T) {
	output, status := runDemo(t, nil)
	require.Zero(t, status)
	for _, want := range []string{
		`^web1 is signed`, `^db1 is accepted`, `^master2/pki/minions:\ndb1$`, `^master2/pki/minions_rejected:\ndb1$`,
		`^web1 +puppet +signed `, `^web2 +puppet +revoked `, `^db1 +salt +rejected `,
	} {
		assert.True(t, regexp.MustCompile("(?m)"+want).MatchString(output), want)
	}
}

func TestDemoCleansUpWhenInterrupted(t *testing.T) {
	fleettest.Slow(t)
	for name, interrupt := range map[string]func(pid int) error{
		"Ctrl-C":                      func(pid int) error { return syscall.Kill(-pid, syscall.SIGINT) },
		"SIGTERM to the script alone": func(pid int) error { return syscall.Kill(pid, syscall.SIGTERM) },
	} {
		t.Run(name, func(t *testing.T) {
			_, status := runDemo(t, interrupt)
			assert.NotZero(t, status)
		})
	}
}
