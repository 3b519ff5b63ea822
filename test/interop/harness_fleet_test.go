//go:build interop && linux

package interop

import (
	"crypto/tls"
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// server is an authority or a frontend. It keeps its directory and ports across restarts.
type server struct {
	*daemon
	name, dir string
	port      int
	args      []string
	// bundle is the file that clients trust.
	bundle string
	// tls, if set, is how try and dial connect instead.
	tls *tls.Config
}

// start starts the server, for the first time or again, and waits until it is ready.
func (s *server) start(t *testing.T) {
	t.Helper()
	s.daemon = startDaemon(t, s.name, os.Getenv(binaryVariable), append(s.args, "--dir", s.dir, "--listen", loopback(s.port))...)
	waitFor(t, s.name+" to be ready", func() bool {
		reply, err := s.try(t, http.MethodGet, "/status/v1/simple", "")
		return err == nil && reply.body == "running"
	}, s.daemon)
}

// fleet is an authority, and the admin's command line to it.
type fleet struct {
	authority *server
	grpc      string
}

// startFleet makes a CA and starts its authority, with these flags added to `serve`.
func startFleet(t *testing.T, flags ...string) *fleet {
	t.Helper()
	return serveFleet(t, filepath.Join(t.TempDir(), "authority"), append([]string{"--init"}, flags...)...)
}

func serveFleet(t *testing.T, dir string, flags ...string) *fleet {
	t.Helper()
	f := newFleet(t, dir, flags...)
	f.authority.start(t)
	return f
}

// newFleet returns a fleet whose authority has yet to start.
func newFleet(t *testing.T, dir string, flags ...string) *fleet {
	t.Helper()
	grpc := loopback(freePort(t))
	authority := &server{
		name: "authority", dir: dir, port: freePort(t), bundle: filepath.Join(dir, "ca.pem"),
		args: slices.Concat([]string{"serve", "--grpc-listen", grpc}, flags),
	}
	return &fleet{authority, grpc}
}

// addFrontend joins a frontend that agents reach as "localhost".
func (f *fleet) addFrontend(t *testing.T, name string, flags ...string) *server {
	t.Helper()
	return f.addFrontendOn(t, freePort(t), name, flags...)
}

func (f *fleet) addFrontendOn(t *testing.T, port int, name string, flags ...string) *server {
	t.Helper()
	dir := t.TempDir()
	token := f.cli(t, "token", "create", "--role", "frontend", "--name", name, "--alt-name", "localhost").ok(t)
	frontend := &server{
		name: name, dir: filepath.Join(dir, "frontend"), port: port, bundle: f.authority.bundle,
		args: slices.Concat([]string{"frontend", "--authority", f.grpc, "--token-file", writeFile(t, dir, "token", token)}, flags),
	}
	frontend.start(t)
	return frontend
}

// cli runs a fleetpki command as the admin.
func (f *fleet) cli(t *testing.T, args ...string) result {
	t.Helper()
	return fleetpki(t, f.authority.dir, args...)
}

func fleetpki(t *testing.T, dir string, args ...string) result {
	t.Helper()
	return run(t, os.Getenv(binaryVariable), slices.Concat(args, []string{"--dir", dir})...)
}

// row is an element of `list --json`.
type row struct{ Name, Kind, State, Fingerprint string }

func (f *fleet) list(t *testing.T, args ...string) []row {
	t.Helper()
	var rows []row
	require.NoError(t, json.Unmarshal([]byte(f.cli(t, append([]string{"list", "--json"}, args...)...).ok(t)), &rows))
	return rows
}

// states maps every host to its state.
func (f *fleet) states(t *testing.T) map[string]string {
	t.Helper()
	states := map[string]string{}
	for _, r := range f.list(t, "--all") {
		states[r.Name] = r.State
	}
	return states
}
