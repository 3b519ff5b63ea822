package mirror

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/netaddr"
)

const (
	// DefaultProbe is where a stock compiler listens.
	DefaultProbe = "127.0.0.1:8140"
	// probeTimeout bounds a connection with its handshake, and then its request.
	probeTimeout = 5 * time.Second
	// probePath needs no certificate under the stock auth.conf, and no JRuby.
	probePath = "/status/v1/simple"
)

var errOwnListener = errors.New("this frontend itself listens there")

// Probe says where to look at the compiler.
type Probe struct {
	// Named means that the operator gave the address, and it is not just the default.
	Named bool
	// Address is HOST:PORT.
	Address string
	// Fronted is for a compiler in front mode, which enforces nothing.
	Fronted bool
	// Frontend is the one certificate that such a compiler accepts, or nil if it speaks plain HTTP.
	Frontend *tls.Certificate
	// Own is the frontend's listener, which must never pass for the compiler.
	Own net.Addr
}

// ParseProbe reads HOST:PORT, or :PORT for loopback.
func ParseProbe(text string) (string, error) {
	host, port, ok := netaddr.Split(text, "")
	if !ok {
		return "", fmt.Errorf("--puppet-probe must be the HOST:PORT at which the compiler ends TLS, as in %s", DefaultProbe)
	}
	if host == "" {
		host = "127.0.0.1"
	}
	return net.JoinHostPort(host, port), nil
}

// observation is what one connection to the compiler showed.
type observation struct {
	// err is nil if a server answered. absent means that none listens there at all.
	err    error
	absent bool
	// chain is what the server sent, and trusts the subjects of the CAs whose
	// certificates it asked for. A server need not name those.
	chain  []*x509.Certificate
	trusts [][]byte
	// resumed means that it accepted the session that was offered, and session is the one to offer next.
	resumed bool
	session *tls.ClientSessionState
	// status is that of the reply to a request, or zero if none came.
	status int
	// puppetServer means that the reply came from Puppet Server with nothing
	// between, and starting that it is not ready for agents.
	puppetServer, starting bool
}

func (s observation) serves() bool { return s.err == nil && !s.starting }

// differs says how the server is not running on want, as far as a handshake shows.
func (s observation) differs(want *snapshot) error {
	if len(s.chain) == 0 {
		return nil
	}
	lacks := func(der []byte) bool {
		return !slices.ContainsFunc(s.chain, func(cert *x509.Certificate) bool { return bytes.Equal(cert.Raw, der) })
	}
	switch leaf := s.chain[0]; {
	case !bytes.Equal(leaf.Raw, want.pair.Certificate[0]):
		return fmt.Errorf("shows another certificate than the ssldir's (%.100q from %.100q, serial %X)", leaf.Subject.CommonName, leaf.Issuer.CommonName, leaf.SerialNumber)
	case slices.ContainsFunc(want.pair.Certificate, lacks):
		return errors.New("does not send the intermediate that the ssldir's certificate file holds")
	case len(s.trusts) > 0 && !slices.EqualFunc(distinct(s.trusts), want.subjects, bytes.Equal):
		return errors.New("trusts other CAs than those of the ssldir's certs/ca.pem")
	}
	return nil
}

func distinct(names [][]byte) [][]byte {
	return slices.CompactFunc(slices.SortedFunc(slices.Values(names), bytes.Compare), bytes.Equal)
}

// prober connects to the compiler. Each connection is new, so none is answered by a worker that a reload has retired.
type prober struct {
	Probe
	name string
	// met, unless it is nil, is set whenever a server takes a connection.
	met *atomic.Bool
}

// look connects, offering session if it is not nil, and makes one request.
func (p prober) look(ctx context.Context, want *snapshot, session *tls.ClientSessionState) observation {
	conn, seen := p.open(ctx, want, session)
	if conn != nil {
		conn.close()
	}
	return seen
}

// open is look, and leaves the connection open. It shows the compiler's own
// certificate only to a server that insists on one, since a server that is behind may refuse it.
func (p prober) open(ctx context.Context, want *snapshot, session *tls.ClientSessionState) (*probeConn, observation) {
	if p.Fronted {
		return p.connect(ctx, p.Frontend, nil)
	}
	conn, seen := p.connect(ctx, &tls.Certificate{}, session)
	if isAlert(seen.err) {
		return p.connect(ctx, &want.pair, session)
	}
	return conn, seen
}

func (p prober) connect(ctx context.Context, identity *tls.Certificate, session *tls.ClientSessionState) (*probeConn, observation) {
	raw, err := (&net.Dialer{Timeout: probeTimeout}).DialContext(ctx, "tcp", p.Address)
	if err != nil {
		return nil, observation{err: err, absent: errors.Is(err, errRefused)}
	}
	if p.reachesOwn(raw) {
		_ = raw.Close()
		return nil, observation{err: errOwnListener, absent: true}
	}
	if p.met != nil {
		p.met.Store(true)
	}
	conn := &probeConn{Conn: raw, host: p.name, release: context.AfterFunc(ctx, func() { _ = raw.Close() })}
	var seen observation
	jar := &sessionJar{offer: session}
	if identity != nil {
		secured := tls.Client(raw, &tls.Config{
			InsecureSkipVerify: true, //nolint:gosec // The chain is compared with the ssldir's, and no secret is sent.
			ServerName:         p.name,
			ClientSessionCache: jar,
			GetClientCertificate: func(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
				seen.trusts = request.AcceptableCAs
				return identity, nil
			},
		})
		_ = raw.SetDeadline(time.Now().Add(probeTimeout))
		if err := secured.HandshakeContext(ctx); err != nil {
			conn.close()
			return nil, observation{err: err}
		}
		state := secured.ConnectionState()
		conn.Conn, seen.chain, seen.resumed = secured, state.PeerCertificates, state.DidResume
	}
	if p.Fronted {
		// The front judges this handshake. Here it only counts whether the compiler serves.
		seen, jar = observation{}, &sessionJar{}
	}
	conn.replies = bufio.NewReader(conn.Conn)
	// TLS 1.3 sends its tickets, and its refusal of a client, only after the handshake.
	reply, body, err := conn.ask()
	seen.session = jar.issued
	if err != nil {
		conn.close()
		if p.Fronted || isAlert(err) {
			return nil, observation{err: err}
		}
		return nil, seen
	}
	// Apache and nginx always name themselves.
	server := reply.Header.Get("Server")
	seen.status = reply.StatusCode
	seen.starting = reply.StatusCode == http.StatusServiceUnavailable && (body == "starting" || body == "stopping")
	seen.puppetServer = (server == "" || strings.HasPrefix(server, "Jetty")) &&
		(body == "running" || seen.starting || strings.HasPrefix(body, "Forbidden request: "))
	if reply.Close {
		conn.close()
		return nil, seen
	}
	return conn, seen
}

// reachesOwn reports whether a connection went to the frontend's own listener.
func (p prober) reachesOwn(conn net.Conn) bool {
	own, _ := p.Own.(*net.TCPAddr)
	from, _ := conn.LocalAddr().(*net.TCPAddr)
	to, _ := conn.RemoteAddr().(*net.TCPAddr)
	if own == nil || from == nil || to == nil || own.Port != to.Port {
		return false
	}
	return own.IP.Equal(to.IP) || own.IP.IsUnspecified() && (to.IP.IsLoopback() || to.IP.Equal(from.IP))
}

// isAlert reports whether the server ended TLS on purpose.
func isAlert(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Op == "remote error"
}

// sessionJar is the session cache of one connection.
type sessionJar struct{ offer, issued *tls.ClientSessionState }

func (j *sessionJar) Get(string) (*tls.ClientSessionState, bool) { return j.offer, j.offer != nil }

func (j *sessionJar) Put(_ string, session *tls.ClientSessionState) { j.issued = session }

// probeConn is a connection to the compiler that can carry further requests.
type probeConn struct {
	net.Conn
	replies *bufio.Reader
	host    string
	release func() bool
}

func (c *probeConn) close() {
	c.release()
	_ = c.Close()
}

// ask returns a reply, which is closed already, and its body.
func (c *probeConn) ask() (http.Response, string, error) {
	const maxBody = 64 << 10
	_ = c.SetDeadline(time.Now().Add(probeTimeout))
	if _, err := fmt.Fprintf(c, "GET %s HTTP/1.1\r\nHost: %s\r\nUser-Agent: fleetpki-probe\r\n\r\n", probePath, c.host); err != nil {
		return http.Response{}, "", err
	}
	reply, err := http.ReadResponse(c.replies, nil)
	if err != nil {
		return http.Response{}, "", err
	}
	defer reply.Body.Close()
	body, err := io.ReadAll(io.LimitReader(reply.Body, maxBody))
	return *reply, string(body), err
}

// awaitClosure keeps the connection in use, so that no idle timeout ends it. It
// reports true if the server then closed it unannounced, as one that reloads does.
// It reports false if the server announced a limit on requests, or stalled.
func (c *probeConn) awaitClosure() bool {
	const pause = 500 * time.Millisecond
	defer c.close()
	for {
		_ = c.SetDeadline(time.Now().Add(pause))
		if _, err := c.replies.Peek(1); !errors.Is(err, os.ErrDeadlineExceeded) {
			return err != nil
		}
		if reply, _, err := c.ask(); err != nil || reply.Close {
			return err != nil && !errors.Is(err, os.ErrDeadlineExceeded)
		}
	}
}

const (
	// sessionRenewal keeps a witness's session young, so that its expiry never passes for a reload.
	sessionRenewal = 2 * time.Second
	// sessionTrust is how long a session that could not be renewed still proves anything.
	sessionTrust = 30 * time.Second
)

// witness finds out whether the server has read its files since a moment at which they were in place.
//
// A handshake does not show which CRL a server holds. But Puppet Server, Apache
// and nginx all take in a CRL by building their TLS context anew, which ends the
// sessions of the old one. So the witness keeps a session, and tries to resume
// it. As long as that works, a revoked agent could resume its own.
//
// A server that resumes no sessions gives itself away by closing an open
// connection, by going down, or by showing another certificate.
type witness struct {
	probe prober
	want  *snapshot
	// before is how the server looked at first, and last at the latest look.
	before, last observation
	answered     time.Time

	// sessions are oldest first. The oldest is tried. A newer one takes its place
	// only after both were held for a while, since it might be from after a reload.
	sessions []*tls.ClientSessionState
	renewed  time.Time
	// resumes means that sessions are the evidence, and ended that the last try failed.
	resumes, ended bool
	// doubtful means that a try of the only session was cut off. The server may have
	// spent it, so its end proves nothing alone. If it resumes, it proves as much as ever.
	doubtful bool

	restarted    bool
	held, closed atomic.Bool
	stop         func()
	// commanded means that the reload command has succeeded meanwhile.
	commanded bool
}

// newWitness needs want to be on disk. The caller calls stop.
func newWitness(ctx context.Context, probe prober, want *snapshot) *witness {
	w := &witness{probe: probe, want: want, stop: func() {}}
	// Some servers issue sessions that they never resume, so each is tried first.
	// One try may also fail because Puppet Server rereads the new CRL just then.
	for range 4 {
		w.before = probe.look(ctx, want, nil)
		w.last, w.restarted, w.answered = w.before, w.before.absent, time.Now()
		if w.before.session == nil {
			break
		}
		w.sessions = []*tls.ClientSessionState{w.before.session}
		// The second try shows whether the server issues a session to follow the first,
		// and that the spare is from before any reload. A reload may cut one try off.
		first, spare := w.trySession(ctx), probe.look(ctx, want, nil).session
		if w.resumes = first && w.trySession(ctx); w.resumes {
			if spare != nil {
				w.sessions = append(w.sessions, spare)
			}
			w.renewed = time.Now()
			break
		}
		w.sessions, w.ended, w.doubtful = nil, false, false
	}
	return w
}

// holdConnection adds an open connection to the evidence. A busy server may close
// one for other reasons, so it serves only to confirm a reload that was ordered.
func (w *witness) holdConnection(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	var holder sync.WaitGroup
	w.stop = func() {
		cancel()
		holder.Wait()
	}
	conn, _ := w.probe.open(ctx, w.want, nil)
	w.held.Store(conn != nil)
	holder.Go(func() {
		for ; conn != nil; conn, _ = w.probe.open(ctx, w.want, nil) {
			if conn.awaitClosure() {
				w.closed.Store(ctx.Err() == nil)
				return
			}
		}
	})
}

// look brings the evidence up to date, and returns what a new connection shows.
func (w *witness) look(ctx context.Context) observation {
	seen := w.probe.look(ctx, w.want, nil)
	w.last, w.restarted = seen, w.restarted || seen.absent
	if seen.err != nil {
		return seen
	}
	if !w.ended && time.Since(w.answered) > sessionTrust {
		w.sessions = nil
	}
	w.answered = time.Now()
	// Only a session that was issued while the oldest still held is from before the reload.
	if w.trySession(ctx) && seen.session != nil && time.Since(w.renewed) > sessionRenewal {
		w.sessions, w.renewed = append(w.sessions[max(0, len(w.sessions)-1):], seen.session), time.Now()
	}
	return seen
}

// trySession reports whether the server has resumed the oldest session.
func (w *witness) trySession(ctx context.Context) bool {
	if len(w.sessions) == 0 {
		return false
	}
	// Java takes each ticket once, and issues the next along with its reply.
	switch try := w.probe.look(ctx, w.want, w.sessions[0]); {
	case try.resumed && (try.session != nil || try.status != 0):
		w.ended, w.doubtful, w.sessions[0] = false, false, cmp.Or(try.session, w.sessions[0])
		return true
	case try.err == nil && !try.resumed:
		w.ended = true
	case try.absent || w.ended:
	case len(w.sessions) > 1:
		w.sessions = w.sessions[1:] // It may be spent, and would then fail for that alone.
	default:
		w.doubtful = true
	}
	return false
}

// reloaded reports whether the server, as last seen, has read its files and resumes no session from before.
func (w *witness) reloaded() bool {
	switch {
	case w.last.err != nil:
		return false
	case len(w.sessions) > 0:
		return w.ended && (!w.doubtful || w.otherSign())
	default:
		return w.otherSign()
	}
}

// proven reports whether the files that it has read are the witness's.
func (w *witness) proven() bool { return w.reloaded() && w.last.differs(w.want) == nil }

// otherSign reports whether there was a sign of a reload other than the end of a session.
func (w *witness) otherSign() bool {
	return w.restarted || w.closed.Load() || w.before.differs(w.want) != nil && w.last.differs(w.want) == nil
}

// spent reports whether no further reload could be seen, so that it takes a new witness.
func (w *witness) spent() bool {
	return w.before.err != nil && !w.restarted || w.doubtful && w.ended && !w.otherSign()
}

// blind reports whether a reload for a CRL would leave no sign at all.
func (w *witness) blind() bool { return !w.resumes && !w.held.Load() }
