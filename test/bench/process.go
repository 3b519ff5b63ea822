//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
)

const anyPort = "127.0.0.1:0"

// traceHeap is the environment in which a Go program logs its heap.
var traceHeap = []string{"GODEBUG=gctrace=1"}

func command(ctx context.Context, env []string, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...) //nolint:gosec // The programs to measure.
	// An operator's settings could point the run at a real store.
	inherited := slices.DeleteFunc(os.Environ(), func(setting string) bool { return strings.HasPrefix(setting, "FLEETPKI_") })
	cmd.Env = slices.Concat(inherited, env)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// output runs a command to its end.
func output(cmd *exec.Cmd) (stdout, stderr []byte, err error) {
	var messages bytes.Buffer
	cmd.Stderr = &messages
	if stdout, err = cmd.Output(); err != nil {
		err = fmt.Errorf("%s: %w\n%s", cmd, err, tail(messages.Bytes()))
	}
	return stdout, messages.Bytes(), err
}

func tail(text []byte) []byte { return text[max(0, len(text)-2000):] }

// daemon is a server's process. It logs to a file, which costs this process nothing.
type daemon struct {
	cmd     *exec.Cmd
	logFile string
}

func (b *bench) startDaemon(cmd *exec.Cmd) (*daemon, error) {
	file, err := os.CreateTemp(b.work, "log")
	if err != nil {
		return nil, err
	}
	defer file.Close()
	cmd.Stderr = file
	if cmd.Stdout == nil {
		cmd.Stdout = file
	}
	return &daemon{cmd, file.Name()}, cmd.Start()
}

// stop may be called again.
func (d *daemon) stop() {
	defer time.AfterFunc(time.Minute, func() { _ = d.cmd.Process.Kill() }).Stop()
	_ = d.cmd.Process.Signal(syscall.SIGTERM)
	_ = d.cmd.Wait()
}

// exited leaves the process for stop to collect.
func (d *daemon) exited() bool {
	var info unix.Siginfo
	err := unix.Waitid(unix.P_PID, d.cmd.Process.Pid, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil)
	return err != nil || info.Signo != 0
}

func (d *daemon) logged() []byte {
	text, _ := os.ReadFile(d.logFile)
	return text
}

func (d *daemon) failedToStart(cause error) error {
	d.stop()
	return fmt.Errorf("%s did not start: %w\n%s", d.cmd, cause, tail(d.logged()))
}

var heapAtCollection = regexp.MustCompile(`(?m)^gc \d+ @.* \d+->(\d+)->\d+ MB`)

// peakHeap reads the largest heap, garbage included, from a log made with traceHeap.
// Without a collection in the log, nothing was measured.
func peakHeap(of string, log []byte) figure {
	if !heapAtCollection.Match(log) {
		return figure{}
	}
	peak := 0
	for _, match := range heapAtCollection.FindAllSubmatch(log, -1) {
		size, _ := strconv.Atoi(string(match[1]))
		peak = max(peak, size)
	}
	return figure{Of: of, Value: float64(peak), Unit: "MB"}
}

// site is where an authority keeps its state.
type site struct {
	dir string
	// storeURL is empty for bbolt.
	storeURL string
	// storePIDs are the database's processes.
	storePIDs []int
}

// newSite returns a site on bbolt if there is no database.
func (b *bench) newSite(db *database) (site, error) {
	parent, err := os.MkdirTemp(b.work, "site")
	s := site{dir: filepath.Join(parent, "data")}
	if db != nil {
		s.storeURL, s.storePIDs = db.NewDatabase(), db.pids
	}
	return s, err
}

// flags are for the commands that open the store.
func (s site) flags() []string {
	if s.storeURL == "" {
		return []string{"--dir", s.dir}
	}
	return []string{"--dir", s.dir, "--store", s.storeURL}
}

// node is a running authority or frontend.
type node struct {
	*server
	*daemon
	site
	grpc    string
	startUp time.Duration
	// ownDir is a frontend's data directory.
	ownDir string
}

// discard stops a node, and gives back the room that a frontend's replica takes.
func (n *node) discard() {
	n.stop()
	_ = os.RemoveAll(n.ownDir) // What is left goes with the run's directory.
}

// startNode returns once fleetpki has said that it is ready. Clients get the trust and
// the admin of the site.
func (b *bench) startNode(ctx context.Context, at site, env []string, args ...string) (*node, error) {
	cmd := command(ctx, env, b.binary, append(args, "--listen", anyPort, "--json")...)
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	start := time.Now()
	d, err := b.startDaemon(cmd)
	if err != nil {
		return nil, err
	}
	defer time.AfterFunc(patience, func() { stdout.Close() }).Stop()
	var ready struct {
		Listen string `json:"listen"`
		GRPC   string `json:"grpc_listen"`
	}
	if err := json.NewDecoder(stdout).Decode(&ready); err != nil {
		return nil, d.failedToStart(err)
	}
	n := &node{daemon: d, site: at, grpc: ready.GRPC, startUp: time.Since(start)}
	dir := datadir.Dir(at.dir)
	if n.server, err = newServer("fleetpki", ready.Listen, dir.Bundle(), dir.Certificate(pb.Role_ROLE_ADMIN), dir.Key(pb.Role_ROLE_ADMIN)); err != nil {
		return nil, d.failedToStart(err)
	}
	n.pids = []int{cmd.Process.Pid}
	return n, nil
}

func (b *bench) serve(ctx context.Context, at site, keyType ca.KeyType, env []string, flags ...string) (*node, error) {
	args := []string{"serve", "--grpc-listen", anyPort, "--autosign", "true", "--request-rate", "0"}
	n, err := b.startNode(ctx, at, env, slices.Concat(args, at.flags(), flags)...)
	if err != nil {
		return nil, err
	}
	n.keyType, n.pids = keyType, append(n.pids, at.storePIDs...)
	return n, nil
}

// newAuthority starts an authority with a new CA.
func (b *bench) newAuthority(ctx context.Context, keyType ca.KeyType) (*node, error) {
	at, err := b.newSite(b.database)
	if err != nil {
		return nil, err
	}
	return b.serve(ctx, at, keyType, nil, "--init", "--key-type", string(keyType))
}

// cli runs a command as the authority's admin.
func (b *bench) cli(ctx context.Context, authority *node, args ...string) ([]byte, error) {
	stdout, _, err := output(command(ctx, nil, b.binary, append(args, "--dir", authority.dir)...))
	return stdout, err
}

func (b *bench) newFrontend(ctx context.Context, authority *node, env []string, flags ...string) (*node, error) {
	dir, err := os.MkdirTemp(b.work, "frontend")
	if err != nil {
		return nil, err
	}
	token, err := b.cli(ctx, authority, "token", "create", "--role", "frontend", "--name", filepath.Base(dir)+".bench.test", "--alt-name", "localhost")
	if err != nil {
		return nil, err
	}
	if err := writeFiles(dir, map[string]string{"token": string(token)}); err != nil {
		return nil, err
	}
	args := []string{"frontend", "--dir", filepath.Join(dir, "data"), "--authority", authority.grpc, "--token-file", filepath.Join(dir, "token")}
	n, err := b.startNode(ctx, authority.site, env, append(args, flags...)...)
	if err != nil {
		return nil, err
	}
	n.name, n.keyType, n.agent.ServerName = "frontend", authority.keyType, "localhost"
	n.ownDir = filepath.Join(dir, "data")
	return n, nil
}

// freePort is for a server that cannot choose its own.
func freePort() (int, error) {
	listener, err := net.Listen("tcp", anyPort)
	if err != nil {
		return 0, err
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}

func writeFiles(dir string, files map[string]string) error {
	for name, text := range files {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			return err
		}
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			return err
		}
	}
	return nil
}
