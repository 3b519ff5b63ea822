//go:build faults && linux

package faults

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// patience only ends a test that hangs. No test passes or fails by its speed.
const patience = 2 * time.Minute

// command has no environment, so that none of the developer's settings apply,
// and does not outlive a test binary that timed out.
func command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = []string{}
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// output runs a program, and puts all that it said into the error if it fails.
func output(ctx context.Context, program string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var stderr strings.Builder
	cmd := command(ctx, program, args...)
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s%s", cmd, err, stdout, &stderr)
	}
	return string(stdout), err
}

// eventually repeats try until it succeeds.
func eventually(t *testing.T, try func() error) {
	t.Helper()
	for deadline, pause := time.Now().Add(patience), time.Millisecond; ; pause = min(pause+pause/4, 100*time.Millisecond) {
		err := try()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting: %v", err)
		}
		time.Sleep(pause)
	}
}

// transcript is in memory, where a full disk does not reach it.
type transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *transcript) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *transcript) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// server is an authority or a frontend, which keeps its directory and ports through many lives.
type server struct {
	t            *testing.T
	dir, address string
	args         []string

	// The rest belongs to the present life.
	cmd         *exec.Cmd
	stdout, log *transcript
	ended       chan struct{}
}

func newServer(t *testing.T, dir string, args ...string) *server {
	t.Helper()
	s := &server{t: t, dir: dir, address: freeAddress(t)}
	s.args = slices.Concat(args, []string{"--json", "--dir", dir, "--listen", s.address})
	t.Cleanup(func() {
		if s.cmd == nil {
			return
		}
		<-s.ended
		if log := s.log.String(); t.Failed() {
			t.Logf("the last log of %s ends:\n%s", s.cmd, log[max(0, len(log)-3000):])
		}
	})
	return s
}

// launch does not wait for the server to be ready.
func (s *server) launch() {
	s.t.Helper()
	cmd, ended := command(s.t.Context(), binary, s.args...), make(chan struct{})
	s.stdout, s.log = &transcript{}, &transcript{}
	cmd.Stdout, cmd.Stderr = s.stdout, s.log
	require.NoError(s.t, cmd.Start())
	s.cmd, s.ended = cmd, ended
	go func() {
		_ = cmd.Wait() // ProcessState tells how it ended.
		close(ended)
	}()
}

// start returns how long the server took to be ready.
func (s *server) start() time.Duration {
	s.t.Helper()
	began := time.Now()
	s.launch()
	s.awaitReady()
	return time.Since(began)
}

func (s *server) awaitReady() {
	s.t.Helper()
	s.await(s.stdout, `"listen"`)
}

// awaitLaunch waits until the server is ready, has refused to start, or has logged one of these texts.
func (s *server) awaitLaunch(texts ...string) {
	s.t.Helper()
	eventually(s.t, func() error {
		log := s.log.String()
		if s.hasEnded() || s.stdout.String() != "" || slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(log, text) }) {
			return nil
		}
		return fmt.Errorf("%s is still starting", s.cmd)
	})
}

func (s *server) await(in *transcript, text string) {
	s.t.Helper()
	eventually(s.t, func() error {
		if s.hasEnded() {
			s.t.Fatalf("%s ended by itself: %s", s.cmd, s.cmd.ProcessState)
		}
		if !strings.Contains(in.String(), text) {
			return fmt.Errorf("%s has not said %s", s.cmd, text)
		}
		return nil
	})
}

func (s *server) hasEnded() bool {
	select {
	case <-s.ended:
		return true
	default:
		return false
	}
}

func (s *server) signal(signal syscall.Signal) {
	s.t.Helper()
	require.NoError(s.t, s.cmd.Process.Signal(signal), "%s ended by itself", s.cmd)
}

// kill is kill -9. A server that had ended by itself fails the test.
func (s *server) kill() {
	s.t.Helper()
	s.signal(syscall.SIGKILL)
	<-s.ended
	require.Equal(s.t, "signal: killed", s.cmd.ProcessState.String(), "%s ended by itself", s.cmd)
}

// freeAddress stays below the ports of outgoing connections, one of which could
// otherwise take the place of a server between two lives.
func freeAddress(t *testing.T) string {
	t.Helper()
	var address string
	eventually(t, func() error {
		address = fmt.Sprintf("127.0.0.1:%d", 10000+rand.N(10000))
		if _, taken := addressesTaken.LoadOrStore(address, true); taken {
			return fmt.Errorf("%s is taken", address)
		}
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return err
		}
		return listener.Close()
	})
	return address
}

var addressesTaken sync.Map
