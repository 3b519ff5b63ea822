package fleettest

import (
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/vmihailenco/msgpack/v5"
)

// SaltMaster plays the two parts of a salt-master that a frontend observes: its
// event bus, and the loop that takes dropfiles.
type SaltMaster struct {
	// SockDir is short enough for the path of a socket, which a test's own directory may not be.
	SockDir string

	t        T
	cacheDir string
	hung     sync.RWMutex

	running sync.Mutex
	port    net.Listener
	// ended is closed once port accepts no more.
	ended chan struct{}

	mu      sync.Mutex
	readers map[net.Conn]bool
}

// T is what a helper needs of a test, if a script may use it too.
type T interface {
	require.TestingT
	Cleanup(func())
}

// StartSaltMaster opens a bus, which is closed when the test ends.
func StartSaltMaster(t T, cacheDir string) *SaltMaster {
	sockDir, err := os.MkdirTemp("", "sock")
	require.NoError(t, err)
	m := &SaltMaster{SockDir: sockDir, t: t, cacheDir: cacheDir, readers: map[net.Conn]bool{}}
	t.Cleanup(func() {
		m.Stop()
		_ = os.RemoveAll(sockDir)
	})
	m.Start()
	return m
}

// Start opens the bus after Stop.
func (m *SaltMaster) Start() {
	port, err := net.Listen("unix", filepath.Join(m.SockDir, "master_event_pub.ipc"))
	require.NoError(m.t, err)
	ended := make(chan struct{})
	m.running.Lock()
	m.port, m.ended = port, ended
	m.running.Unlock()
	go func() {
		defer close(ended)
		for conn, err := port.Accept(); err == nil; conn, err = port.Accept() {
			if conn.RemoteAddr().String() == m.marker() {
				_ = conn.Close()
				continue
			}
			m.mu.Lock()
			m.readers[conn] = true
			m.mu.Unlock()
			go m.serve(conn)
		}
	}()
}

func (m *SaltMaster) marker() string { return filepath.Join(m.SockDir, "marker") }

// awaitReaders returns once all who have connected are among the readers. A dial succeeds before
// it is accepted, so we queue behind them, under an address by which Start knows us.
func (m *SaltMaster) awaitReaders() {
	m.running.Lock()
	defer m.running.Unlock()
	defer os.Remove(m.marker())
	dialer := net.Dialer{LocalAddr: &net.UnixAddr{Net: "unix", Name: m.marker()}}
	if conn, err := dialer.Dial("unix", m.port.Addr().String()); err == nil { // A bus that is closed has no readers.
		_, _ = io.Copy(io.Discard, conn)
		_ = conn.Close()
	}
}

func (m *SaltMaster) serve(conn net.Conn) {
	_, _ = io.Copy(io.Discard, conn)
	m.hung.RLock()
	defer m.hung.RUnlock()
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.readers, conn)
	_ = conn.Close()
}

// Stop closes the bus, as a master that ends does.
func (m *SaltMaster) Stop() {
	m.running.Lock()
	defer m.running.Unlock()
	_ = m.port.Close()
	<-m.ended // A connection that is being accepted must end too.
	m.mu.Lock()
	defer m.mu.Unlock()
	for conn := range m.readers {
		_ = conn.Close()
	}
}

// Hang keeps the bus open but has it answer nothing, until resume is called.
func (m *SaltMaster) Hang() (resume func()) {
	m.hung.Lock()
	return m.hung.Unlock
}

// Rotate tells of a session key that was made at a time.
func (m *SaltMaster) Rotate(at time.Time) {
	m.Fire("key", map[string]any{"rotate_aes_key": true, "_stamp": at.UTC().Format("2006-01-02T15:04:05.000000000")})
}

// Fire puts an event on the bus.
func (m *SaltMaster) Fire(tag string, fields map[string]any) {
	data, err := msgpack.Marshal(fields)
	require.NoError(m.t, err)
	message, err := msgpack.Marshal(map[string]any{"head": struct{}{}, "body": append([]byte(tag+"\n\n"), data...)})
	require.NoError(m.t, err)
	m.awaitReaders()
	m.mu.Lock()
	defer m.mu.Unlock()
	for conn := range m.readers {
		_, _ = conn.Write(message) // That reader may have left.
	}
}

// Maintain is one round of the master's loop. It reports whether there was a dropfile, and so a rotation.
func (m *SaltMaster) Maintain() bool {
	if os.Remove(filepath.Join(m.cacheDir, ".dfn")) != nil {
		return false
	}
	m.Rotate(time.Now())
	return true
}

// SaltConfig is that of a master with a pki_dir. With its transport, a frontend dials no port of this machine.
func SaltConfig(pkiDir string) []byte {
	return []byte("transport: tcp\npki_dir: " + strconv.Quote(pkiDir) + "\n")
}

// PKIDir returns an empty pki_dir, with its master's config in the directory above.
func PKIDir(t testing.TB) string {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "pki")
	require.NoError(t, os.Mkdir(dir, 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "..", "master"), SaltConfig(dir), 0o600))
	return dir
}
