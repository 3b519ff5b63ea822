package client

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	"github.com/fleetpki/fleetpki/internal/errkind"
	"github.com/fleetpki/fleetpki/internal/rpcstatus"
)

const (
	defaultPort = "8141"
	// maxMessageSize leaves room for a CRL of a million entries.
	maxMessageSize = 128 << 20
	// window holds a few pages of a stream. A fixed one spares the pings by which gRPC would size it.
	window = 4 << 20
)

// ErrImpostor means that a server answered, and could not prove that it is the authority.
var ErrImpostor = errors.New("not the authority")

// conn is a lazy connection to the first authority that answers. Its errors
// have kinds and read as plain sentences.
type conn struct {
	failover
	addresses []string
	// impostor is why the last server that answered was not taken for the authority.
	impostor atomic.Pointer[error]
	// replaced is set once a renewal has made another connection.
	replaced atomic.Bool
}

func dial(addresses []string, verify func(presented []*x509.Certificate) error, cert *tls.Certificate) (*conn, error) {
	c := &conn{addresses: addresses}
	config := &tls.Config{
		MinVersion:         tls.VersionTLS13,
		InsecureSkipVerify: true, //nolint:gosec // VerifyConnection checks the pinned CA and the URI instead of a host name.
		VerifyConnection: func(state tls.ConnectionState) error {
			err := verify(state.PeerCertificates)
			c.impostor.Store(&err)
			return err
		},
	}
	if cert != nil {
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return cert, nil }
	}
	for _, address := range addresses {
		authority, err := dialOne(address, config)
		if err != nil {
			return nil, errors.Join(err, c.Close())
		}
		c.authorities = append(c.authorities, authority)
	}
	return c, nil
}

func dialOne(address string, config *tls.Config) (*grpc.ClientConn, error) {
	fixed := manual.NewBuilderWithScheme("fleetpki")
	fixed.InitialState(resolver.State{Addresses: []resolver.Address{{Addr: address}}})
	return grpc.NewClient("fleetpki:///authority",
		grpc.WithResolvers(fixed),
		grpc.WithNoProxy(),
		grpc.WithTransportCredentials(credentials.NewTLS(config)),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 2 * time.Second},
			MinConnectTimeout: 5 * time.Second,
		}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 15 * time.Second, Timeout: 10 * time.Second}),
		grpc.WithStaticStreamWindowSize(window),
		grpc.WithStaticConnWindowSize(window),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageSize)),
	)
}

func (c *conn) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	return c.explain(c.invoke(ctx, method, func(authority *grpc.ClientConn) error {
		return authority.Invoke(ctx, method, request, reply, opts...)
	}))
}

func (c *conn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	s := stream{conn: c}
	if err := c.invoke(ctx, method, func(authority *grpc.ClientConn) (err error) {
		s.authority = slices.Index(c.authorities, authority)
		s.ClientStream, err = authority.NewStream(ctx, desc, method, opts...)
		return err
	}); err != nil {
		return nil, c.explain(err)
	}
	return s, nil
}

type stream struct {
	grpc.ClientStream
	conn      *conn
	authority int
}

func (s stream) SendMsg(m any) error { return s.conn.explain(s.ClientStream.SendMsg(m)) }

func (s stream) RecvMsg(m any) error {
	err := s.ClientStream.RecvMsg(m)
	s.conn.note(s.authority, err)
	return s.conn.explain(err)
}

// transportFailure finds the cause inside gRPC's own wording of a failed connection.
var transportFailure = regexp.MustCompile(`(?:connection error: desc = "(?:transport: )?(?:Error while dialing: )?|error reading (?:from server|server preface): |^write tcp \S+ )([^"]*)`)

func (c *conn) explain(err error) error {
	err = rpcstatus.Decode(err)
	if c.replaced.Load() && errkind.Of(err) == errkind.Unauthenticated {
		// The old certificate's issuer may be retired, which says nothing of the new one.
		return errkind.Unavailable.Errorf("the certificate was renewed during the call; try again")
	}
	if err == nil || errkind.Of(err) != errkind.Unavailable {
		return err
	}
	cause := transportFailure.FindStringSubmatch(err.Error())
	if cause == nil {
		return err
	}
	where := strings.Join(c.addresses, " or ")
	if impostor := c.impostor.Load(); impostor != nil && *impostor != nil && strings.Contains(cause[1], "handshake failed") {
		return errkind.Unauthenticated.Errorf("the server at %s is %w: %w", where, ErrImpostor, *impostor)
	}
	return errkind.Unavailable.Errorf("cannot reach the authority at %s (%s); see that `fleetpki serve` runs, and that this is its gRPC port", where, cause[1])
}

// parseAddresses reads HOST:PORT lists, as flags or files give them. The port may be left out.
func parseAddresses(lists []string) ([]string, error) {
	var addresses []string
	for _, address := range strings.FieldsFunc(strings.Join(lists, ","), func(r rune) bool { return r == ',' || r == ' ' }) {
		host, port, err := net.SplitHostPort(address)
		if err != nil {
			host, port = strings.Trim(address, "[]"), defaultPort
		}
		if _, err := strconv.ParseUint(port, 10, 16); err != nil || host == "" || strings.Contains(address, "/") {
			return nil, fmt.Errorf("%q is not an authority's address; write HOST:PORT, such as pki.example.com:%s", address, defaultPort)
		}
		addresses = append(addresses, net.JoinHostPort(host, port))
	}
	if len(addresses) == 0 {
		return nil, errors.New("no authority was named; pass --authority HOST:PORT")
	}
	return addresses, nil
}
