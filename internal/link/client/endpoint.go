package client

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/attributes"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
)

const (
	// maxMessageSize is enough for a CRL of a million entries.
	maxMessageSize = 128 << 20
	// window holds a few pages of a stream. A fixed one spares the pings by which gRPC would size it.
	window = 4 << 20
	// redialPause keeps a flood of failing calls from causing a handshake each.
	redialPause = time.Second

	fixUnreachable = "see that `fleetpki serve` runs, and that this is its gRPC port"
)

// endpoint is the connection to one address, behind which is an authority or a balancer.
type endpoint struct {
	*grpc.ClientConn
	address  string
	resolver *manual.Resolver
	// shown is the client's own certificate, if it has one.
	shown *x509.Certificate
	// failure is why the last attempt to connect failed, which gRPC passes on only as text.
	failure atomic.Pointer[error]

	mu       sync.Mutex
	redialed time.Time
}

func newEndpoint(address string, verify func(presented []*x509.Certificate) error, cert *tls.Certificate) (_ *endpoint, err error) {
	config := &tls.Config{
		MinVersion:         tls.VersionTLS13,
		NextProtos:         []string{"h2", peerid.WantsSuccession},
		InsecureSkipVerify: true, //nolint:gosec // VerifyConnection checks the pinned CA and the URI instead of a host name.
		VerifyConnection: func(state tls.ConnectionState) error {
			if err := verify(state.PeerCertificates); err != nil {
				return errkind.Unauthenticated.Errorf("the server at %s is %w: %w", address, ErrImpostor, err)
			}
			return nil
		},
	}
	e := &endpoint{address: address, resolver: manual.NewBuilderWithScheme("fleetpki")}
	if cert != nil {
		e.shown = cert.Leaf
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return cert, nil }
	}
	e.resolver.InitialState(e.target())
	e.ClientConn, err = grpc.NewClient("fleetpki:///authority",
		grpc.WithResolvers(e.resolver),
		grpc.WithContextDialer(e.dial),
		grpc.WithTransportCredentials(watchedTLS{credentials.NewTLS(config), e}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 2 * time.Second},
			MinConnectTimeout: 5 * time.Second,
		}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 15 * time.Second, Timeout: 10 * time.Second}),
		grpc.WithStaticStreamWindowSize(window),
		grpc.WithStaticConnWindowSize(window),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageSize)),
	)
	return e, err
}

// target has the dialled name sent in the handshake, since balancers that pass TLS through
// route by it. Its attribute makes gRPC take it for a new address after each redial.
func (e *endpoint) target() resolver.State {
	return resolver.State{Addresses: []resolver.Address{{Addr: e.address, ServerName: e.address, Attributes: attributes.New("redialed", e.redialed)}}}
}

// redial has later calls use a new connection, and lets open ones finish. A balancer
// chooses an authority once for each connection, so only a new one can reach another.
func (e *endpoint) redial() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.GetState() == connectivity.Ready && time.Since(e.redialed) > redialPause {
		e.redialed = time.Now()
		e.resolver.UpdateState(e.target())
	}
}

func (e *endpoint) dial(ctx context.Context, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		e.failure.Store(new(unreachable(address, err.Error())))
	}
	return conn, err
}

func unreachable(address, cause string) error {
	return errkind.Unavailable.Wrap(errkind.WithFix(fixUnreachable, "cannot reach the authority at %s (%s)", address, cause))
}

// watchedTLS tells its endpoint how each handshake ended.
type watchedTLS struct {
	credentials.TransportCredentials
	endpoint *endpoint
}

func (w watchedTLS) ClientHandshake(ctx context.Context, name string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	conn, info, err := w.TransportCredentials.ClientHandshake(ctx, name, raw)
	if err == nil {
		conn, err = awaitVerdict(ctx, conn)
	}
	if err != nil {
		w.endpoint.failure.Store(new(explainHandshake(w.endpoint.address, w.endpoint.shown, err)))
		return nil, nil, err
	}
	w.endpoint.failure.Store(nil)
	return conn, info, nil
}

// awaitVerdict waits for the server's first byte. In TLS 1.3 a server judges the client's certificate
// after the client has finished its handshake, and a client that writes at once may see only a broken pipe.
func awaitVerdict(ctx context.Context, conn net.Conn) (net.Conn, error) {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	ahead := bufio.NewReader(conn)
	if _, err := ahead.Peek(1); err != nil {
		_ = conn.Close()
		return nil, cmp.Or(ctx.Err(), err)
	}
	return peekedConn{conn, ahead}, nil
}

type peekedConn struct {
	net.Conn
	ahead *bufio.Reader
}

func (c peekedConn) Read(p []byte) (int, error) { return c.ahead.Read(p) }

// The TLS alerts by which a server refuses a client's certificate.
const (
	errCertificateExpired tls.AlertError = 45
	errUnknownCA          tls.AlertError = 48
)

const fixJoinAgain = "join again with a token from `fleetpki token create --role ROLE --name NAME --replace`, which an admin gives to `fleetpki login`"

// ErrPostdated means that the client's own certificate has yet to begin, by the authority's clock and by this machine's.
var ErrPostdated = errors.New("it was issued while the authority's clock was ahead")

// ErrRefusedByDate means that the authority answers, and takes the client's own certificate for ended or not yet begun.
var ErrRefusedByDate = errors.New("refuses this certificate")

func explainHandshake(address string, shown *x509.Certificate, err error) error {
	// Outside QUIC, crypto/tls gives an alert that it receives an unexported type with the same text.
	received := func(alert tls.AlertError) bool {
		remote, ok := errors.AsType[*net.OpError](err)
		return ok && remote.Err.Error() == alert.Error()
	}
	switch {
	case errors.Is(err, ErrImpostor):
		return err
	case received(errUnknownCA):
		return errkind.Unauthenticated.Wrap(errkind.WithFix(fixJoinAgain,
			"the authority at %s refuses this certificate, because the CA that issued it was retired, or was lost in a restore", address))
	case received(errCertificateExpired) && shown != nil && time.Now().Before(shown.NotBefore):
		return errkind.Unavailable.Wrap(errkind.WithFix(fixJoinAgain,
			"the authority at %s %w, which is valid only from %s, because %w", address, ErrRefusedByDate, shown.NotBefore.Format(time.DateOnly), ErrPostdated))
	case received(errCertificateExpired):
		// A wrong clock at the authority must not make every frontend take itself for revoked.
		return errkind.Unavailable.Wrap(errkind.WithFix("check the clocks of both machines; if it has ended, join again with a new token",
			"the authority at %s %w, which by its clock has ended or is not valid yet", address, ErrRefusedByDate))
	default:
		return errkind.Unavailable.Wrap(errkind.WithFix(fixUnreachable+"; a balancer in between must pass TLS through, and route this name",
			"%s takes connections, but the TLS handshake failed (%v)", address, err))
	}
}
