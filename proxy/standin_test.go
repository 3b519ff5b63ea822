//go:build unix

package proxy_test

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/flow"
)

// habits are how a stand-in differs from an nginx that is set up as the manual says.
type habits struct {
	// puppetServer has it answer as Puppet Server does, and watches has it reread a crl.pem that changes.
	puppetServer, watches bool
	// lag is how long it takes to act on a signal, and downtime how long a reload then takes it down.
	lag, downtime time.Duration
	// refuses has it drop signals, as over a mistake in its configuration.
	refuses bool
	// keepsSessions has sessions outlive a reload.
	keepsSessions, noSessions, noKeepAlive bool
	needsCertificate                       bool
	// interrupts has a reload cut off the next handshake that offers a session, and keepsConnections no other.
	interrupts, keepsConnections bool
	// ownCRL, if set, is what a reload writes to crl.pem and reads, before its watcher starts.
	ownCRL string
	// status, if set, is that of every reply.
	status int
	// other, if set, is shown in place of the ssldir's certificate.
	other *tls.Certificate
}

// standIn ends TLS from an ssldir. A file stands for the signal that starts or
// reloads it, so the reload command returns before anything has happened.
// test/interop holds the real servers against the same demands.
type standIn struct {
	t                             *testing.T
	address, ssldir, name, signal string

	mu     sync.Mutex
	habits habits
	server *http.Server
	config *tls.Config
	conns  []net.Conn
	// interrupting means that the handshake of habits.interrupts is yet to come.
	interrupting bool
	// crlTime is that of the crl.pem that it has read.
	crlTime time.Time
	// outages are the beginnings and ends of its downtimes.
	outages [][2]time.Time
}

// newStandIn owns its port until the test ends, and refuses connections until it is signalled.
func newStandIn(t *testing.T, ssldir, name string) *standIn {
	t.Helper()
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
	require.NoError(t, err)
	unix.CloseOnExec(socket)
	require.NoError(t, sharePort(socket))
	require.NoError(t, unix.Bind(socket, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	bound, err := unix.Getsockname(socket)
	require.NoError(t, err)
	s := &standIn{t: t, address: fmt.Sprint("127.0.0.1:", bound.(*unix.SockaddrInet4).Port), ssldir: ssldir, name: name, signal: filepath.Join(t.TempDir(), "signal")}
	var running sync.WaitGroup
	running.Go(s.run)
	t.Cleanup(func() {
		running.Wait()
		s.stop()
		_ = unix.Close(socket)
	})
	return s
}

func sharePort(socket int) error {
	return unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)
}

// set takes effect at the next reload.
func (s *standIn) set(h habits) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.habits = h
}

func (s *standIn) reloadByHand() { writeFile(s.t, s.signal, "") }

func (s *standIn) run() {
	for flow.Sleep(s.t.Context(), 10*time.Millisecond) {
		// The signal is taken first, so that it meets the habits that were set before it was given.
		signalled := os.Remove(s.signal) == nil
		s.mu.Lock()
		h := s.habits
		if info, err := os.Stat(filepath.Join(s.ssldir, crlFile)); err == nil && h.watches && s.config != nil && !info.ModTime().Equal(s.crlTime) {
			s.readCRLs(s.config.Clone(), h)
		}
		s.mu.Unlock()
		if !signalled || h.refuses || !flow.Sleep(s.t.Context(), h.lag) {
			continue
		}
		began := time.Now()
		if h.downtime > 0 {
			s.stop()
			flow.Sleep(s.t.Context(), h.downtime)
		}
		s.load(h, began)
	}
}

func (s *standIn) load(h habits, began time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	pair, err := tls.LoadX509KeyPair(filepath.Join(s.ssldir, "certs", s.name+".pem"), filepath.Join(s.ssldir, "private_keys", s.name+".pem"))
	if err != nil {
		s.t.Errorf("a reload found no key with its certificate: %v", err)
		return
	}
	if h.other != nil {
		pair = *h.other
	}
	config := &tls.Config{Certificates: []tls.Certificate{pair}, ClientCAs: x509.NewCertPool(), ClientAuth: tls.RequestClientCert, SessionTicketsDisabled: h.noSessions}
	if h.needsCertificate {
		config.ClientAuth = tls.RequireAndVerifyClientCert
	}
	bundle, _ := os.ReadFile(filepath.Join(s.ssldir, bundleFile))
	config.ClientCAs.AppendCertsFromPEM(bundle)
	s.readCRLs(config, h)
	if h.ownCRL != "" {
		s.overwriteCRLs(config, h)
	}
	for _, conn := range s.conns {
		if !h.keepsConnections {
			_ = conn.Close()
		}
	}
	s.conns, s.outages = nil, append(s.outages, [2]time.Time{began, time.Now()})
	s.interrupting = h.interrupts
	if s.server == nil {
		s.listen()
	}
}

// overwriteCRLs is Puppet Server with its CA service on, and at its worst: its watcher starts only after the repair.
func (s *standIn) overwriteCRLs(config *tls.Config, h habits) {
	path := filepath.Join(s.ssldir, crlFile)
	require.NoError(s.t, durable.WriteFile(path, []byte(h.ownCRL), 0o644))
	s.useCRLs(config, h, []byte(h.ownCRL))
	for flow.Sleep(s.t.Context(), 10*time.Millisecond) {
		if info, err := os.Stat(path); err == nil && readFile(s.t, path) != h.ownCRL {
			s.crlTime = info.ModTime()
			return
		}
	}
}

// readCRLs completes a configuration and puts it in place. Like the real servers, it checks no CRL when it resumes a session.
func (s *standIn) readCRLs(config *tls.Config, h habits) {
	if info, err := os.Stat(filepath.Join(s.ssldir, crlFile)); err == nil {
		s.crlTime = info.ModTime()
	}
	text, _ := os.ReadFile(filepath.Join(s.ssldir, crlFile))
	s.useCRLs(config, h, text)
}

func (s *standIn) useCRLs(config *tls.Config, h habits, text []byte) {
	lists, _ := ca.ParseCRLs(text)
	config.VerifyConnection = func(state tls.ConnectionState) error {
		for _, list := range lists {
			if !state.DidResume && len(state.PeerCertificates) > 0 && slices.ContainsFunc(list.RevokedCertificateEntries, func(entry x509.RevocationListEntry) bool {
				return entry.SerialNumber.Cmp(state.PeerCertificates[0].SerialNumber) == 0
			}) {
				return errors.New("revoked")
			}
		}
		return nil
	}
	var key [32]byte
	if !h.keepsSessions {
		_, _ = rand.Read(key[:])
	}
	config.SetSessionTicketKeys([][32]byte{key})
	s.config = config
}

func (s *standIn) listen() {
	sharing := net.ListenConfig{Control: func(_, _ string, conn syscall.RawConn) (err error) {
		return errors.Join(conn.Control(func(socket uintptr) { err = sharePort(int(socket)) }), err)
	}}
	port, err := sharing.Listen(s.t.Context(), "tcp", s.address)
	if err != nil {
		s.t.Error(err)
		return
	}
	server := &http.Server{Handler: s, ErrorLog: log.New(io.Discard, "", 0), ReadHeaderTimeout: patience, ConnState: func(conn net.Conn, phase http.ConnState) {
		if phase == http.StateNew {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.conns = append(s.conns, conn.(*tls.Conn).NetConn())
		}
	}}
	s.server = server
	go func() {
		_ = server.Serve(tls.NewListener(port, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			s.mu.Lock()
			defer s.mu.Unlock()
			const preSharedKey = 41
			if s.interrupting && slices.Contains(hello.Extensions, preSharedKey) {
				s.interrupting = false
				_ = hello.Conn.Close()
			}
			return s.config, nil
		}}))
	}()
}

func (s *standIn) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	s.mu.Lock()
	h := s.habits
	s.mu.Unlock()
	if !h.puppetServer {
		w.Header().Set("Server", "nginx")
	}
	if h.noKeepAlive {
		w.Header().Set("Connection", "close")
	}
	if h.status != 0 {
		w.WriteHeader(h.status)
	}
	_, _ = io.WriteString(w, "running")
}

func (s *standIn) stop() {
	s.mu.Lock()
	server := s.server
	s.server = nil
	s.mu.Unlock()
	if server != nil {
		_ = server.Close()
	}
}

// accepts reports whether a new connection with a certificate gets an answer.
func (s *standIn) accepts(agent tls.Certificate) bool {
	conn, err := tls.Dial("tcp", s.address, &tls.Config{InsecureSkipVerify: true, Certificates: []tls.Certificate{agent}})
	if err != nil {
		return false
	}
	defer conn.Close()
	_, _ = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
	_, err = conn.Read(make([]byte, 1))
	return err == nil
}

func (s *standIn) lastOutage() [2]time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.outages[len(s.outages)-1]
}
