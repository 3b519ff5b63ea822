// Package pgtest runs the machine's PostgreSQL inside a test, on a socket in a
// directory of its own.
package pgtest

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	// User is the superuser in every URL.
	User = "fleetpki"
	// Password is what the URL's passfile gives any user.
	Password = "pgtest-s3cret"

	requireVariable = "FLEETPKI_INTEROP_REQUIRE"
)

// databases numbers the databases of all servers, since a standby inherits those of its primary.
var databases atomic.Int32

// Server is a PostgreSQL server that stops when its test ends. Its default is
// asynchronous commit, so that Stop loses what a client did not have synced.
// Since only its processes crash, fsync is off; a benchmark must Set it.
type Server struct {
	t        testing.TB
	bin, dir string
	account  *syscall.SysProcAttr
	running  *exec.Cmd
	frozen   []int
	// host is where it also listens over TCP, if anywhere.
	host string
}

// Start makes and starts a server. If none is installed it skips the test, or
// fails it if FLEETPKI_INTEROP_REQUIRE lists postgres.
func Start(t testing.TB) *Server {
	t.Helper()
	s := newServer(t)
	s.run("initdb", "--no-sync", "--no-locale", "--encoding=UTF8", "--auth=scram-sha-256", "--username", User, "--pwfile", s.path("password"))
	s.Restart()
	s.Set("fsync", "off")
	return s
}

// newServer returns a server that has no data directory yet.
func newServer(t testing.TB) *Server {
	t.Helper()
	// The benchmark starts one too, and is no test.
	if testing.Testing() && testing.Short() {
		t.Skip("needs PostgreSQL; `make test ALL=1` runs it")
	}
	s := &Server{t: t, bin: findPrograms(t)}
	// The path of t.TempDir is too long for a socket, and closed to other users.
	dir, err := os.MkdirTemp("", "pgtest") //nolint:usetesting // See above.
	require.NoError(t, err)
	s.dir = dir
	t.Cleanup(func() {
		s.Stop()
		assert.NoError(t, os.RemoveAll(dir))
	})
	require.NoError(t, os.WriteFile(s.path("password"), []byte(Password), 0o600))
	require.NoError(t, os.WriteFile(s.path("passfile"), []byte("*:*:*:*:"+Password+"\n"), 0o600))
	s.account, err = unprivileged(dir, s.path("password"))
	require.NoError(t, err)
	return s
}

// Installed reports whether Start has a server to start.
func Installed() bool { return programDir() != "" }

func programDir() string {
	if found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb"); len(found) > 0 {
		return filepath.Dir(found[len(found)-1])
	}
	if found, err := exec.LookPath("initdb"); err == nil {
		return filepath.Dir(found)
	}
	return ""
}

func findPrograms(t testing.TB) string {
	t.Helper()
	if dir := programDir(); dir != "" {
		return dir
	}
	const reason = "PostgreSQL's initdb is neither in /usr/lib/postgresql nor on PATH; install the postgresql package"
	if slices.Contains(strings.Fields(strings.ReplaceAll(os.Getenv(requireVariable), ",", " ")), "postgres") {
		t.Fatalf("%s lists postgres, but %s", requireVariable, reason)
	}
	fmt.Fprintf(os.Stderr, "SKIPPED %s: %s\n", t.Name(), reason)
	t.Skip(reason)
	return ""
}

func (s *Server) path(name string) string { return filepath.Join(s.dir, name) }

func (s *Server) command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(s.bin, program), append([]string{"-D", s.path("data")}, args...)...) //nolint:gosec,noctx // PostgreSQL's own programs, which Stop ends.
	cmd.Dir, cmd.SysProcAttr = s.dir, s.account
	return cmd
}

func (s *Server) run(program string, args ...string) {
	s.t.Helper()
	cmd := s.command(program, args...)
	cmd.Env = append(os.Environ(), "PGPASSWORD="+Password)
	output, err := cmd.CombinedOutput()
	require.NoError(s.t, err, "%s", output)
}

// Freeze stops all processes of a running server, whose connections stay open and silent.
func (s *Server) Freeze() {
	s.t.Helper()
	var err error
	s.frozen, err = freeze(s.running.Process.Pid)
	require.NoError(s.t, err)
}

// Thaw lets the server go on, if it is frozen.
func (s *Server) Thaw() {
	thaw(s.frozen)
	s.frozen = nil
}

// Stop ends the server as a crash would, if it runs or is frozen.
func (s *Server) Stop() {
	if cmd := s.running; cmd != nil {
		s.running = nil
		require.NoError(s.t, cmd.Process.Signal(syscall.SIGQUIT))
		s.Thaw()
		_ = cmd.Wait() // Its status says only that it was told to quit.
	}
}

// Restart stops the server if it runs, and returns once it answers again at the same URLs.
func (s *Server) Restart() {
	s.t.Helper()
	s.Stop()
	log, err := os.Create(s.path("log"))
	require.NoError(s.t, err)
	defer log.Close()
	cmd := s.command("postgres", "-k", s.dir, "-p", "5432", "-c", "listen_addresses="+s.host, "-c", "shared_buffers=32MB",
		"-c", "synchronous_commit=off", "-c", "wal_writer_delay=10s")
	cmd.Stderr = log
	require.NoError(s.t, cmd.Start())
	s.running = cmd
	if !assert.Eventually(s.t, func() bool { return s.exec("SELECT") == nil }, 2*time.Minute, 50*time.Millisecond) {
		output, _ := os.ReadFile(log.Name())
		require.FailNow(s.t, "PostgreSQL did not start", "%s", output)
	}
}

// ServeTLS restarts the server, which then also listens at port 5432 of host, with a key and its certificate in PEM.
func (s *Server) ServeTLS(host, key, certificate string) {
	s.t.Helper()
	require.NoError(s.t, os.WriteFile(s.path("data/server.key"), []byte(key), 0o600))
	require.NoError(s.t, os.WriteFile(s.path("data/server.crt"), []byte(certificate), 0o600))
	_, err := unprivileged(s.path("data/server.key"), s.path("data/server.crt"))
	require.NoError(s.t, err)
	s.Exec("ALTER SYSTEM SET ssl = on")
	s.host = host
	s.Restart()
}

// NewDatabase returns the URL of a new, empty database. It lists the other servers after this one.
func (s *Server) NewDatabase(others ...*Server) string {
	s.t.Helper()
	name := fmt.Sprint("test", databases.Add(1))
	s.Exec("CREATE DATABASE " + name)
	return s.url(name, others...)
}

func (s *Server) url(database string, others ...*Server) string {
	hosts := s.dir
	for _, other := range others {
		hosts += "," + other.dir
	}
	return "postgres://" + User + "@/" + database + "?" + url.Values{"host": {hosts}, "port": {"5432"}, "passfile": {s.path("passfile")}}.Encode()
}

// Exec runs SQL as the superuser, outside the databases of NewDatabase. It waits for no standby.
func (s *Server) Exec(sql string) {
	s.t.Helper()
	require.NoError(s.t, s.exec(sql))
}

// Await returns once an SQL condition holds.
func (s *Server) Await(condition string) {
	s.t.Helper()
	check := "DO $$ BEGIN ASSERT " + condition + "; END $$"
	require.EventuallyWithT(s.t, func(t *assert.CollectT) { assert.NoError(t, s.exec(check)) }, 2*time.Minute, 20*time.Millisecond, condition)
}

func (s *Server) exec(sql string) error {
	ctx := context.WithoutCancel(s.t.Context())
	conn, err := pgx.Connect(ctx, s.url("postgres")+"&synchronous_commit=local")
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	_, err = conn.Exec(ctx, sql)
	return err
}
