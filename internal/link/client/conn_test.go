package client

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// mock answers health checks, and Status with its own address as the version.
type mock struct {
	pb.UnimplementedAdminServiceServer
	address string
	health  *health.Server
	failing atomic.Bool
}

func (m *mock) Status(context.Context, *pb.StatusRequest) (*pb.StatusResponse, error) {
	if m.failing.Load() {
		return nil, status.Error(codes.Unavailable, "cannot sign")
	}
	return &pb.StatusResponse{Version: m.address}, nil
}

func anyCertificate() tls.Certificate {
	server := httptest.NewTLSServer(nil)
	defer server.Close()
	return server.TLS.Certificates[0]
}

func listen(t *testing.T) net.Listener {
	t.Helper()
	port, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = port.Close() })
	return port
}

func startMock(t *testing.T, config *tls.Config) *mock {
	t.Helper()
	port := listen(t)
	m := &mock{address: port.Addr().String(), health: health.NewServer()}
	config.Certificates = []tls.Certificate{anyCertificate()}
	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(config)))
	healthpb.RegisterHealthServer(server, m.health)
	pb.RegisterAdminServiceServer(server, m)
	go func() { _ = server.Serve(port) }()
	t.Cleanup(server.Stop)
	return m
}

func connect(t *testing.T, addresses ...string) *conn {
	t.Helper()
	c, err := dial(addresses, func([]*x509.Certificate) error { return nil }, new(anyCertificate()))
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func whoAnswers(t *testing.T, c *conn) (string, error) {
	t.Helper()
	reply, err := pb.NewAdminServiceClient(c).Status(t.Context(), &pb.StatusRequest{})
	return reply.GetVersion(), err
}

func TestACallThatFreesNamesIsNotRepeated(t *testing.T) {
	healthy := startMock(t, &tls.Config{}).address
	for method, want := range map[string]int{
		pb.AdminService_Revoke_FullMethodName: 2,
		pb.AdminService_Clean_FullMethodName:  1,
		pb.AdminService_Reject_FullMethodName: 1,
	} {
		calls := 0
		err := connect(t, healthy, healthy).invoke(t.Context(), method, func(*endpoint) error {
			calls++
			return status.Error(codes.Unavailable, "killed in mid-call")
		})
		assert.Equal(t, codes.Unavailable, status.Code(err), method)
		assert.Equal(t, want, calls, method)
	}
}

func TestAnAuthorityThatIsNotReadyIsTheLastResort(t *testing.T) {
	unready, ready := startMock(t, &tls.Config{}), startMock(t, &tls.Config{})
	unready.health.Shutdown()
	got, err := whoAnswers(t, connect(t, unready.address, ready.address))
	require.NoError(t, err)
	assert.Equal(t, ready.address, got)

	got, err = whoAnswers(t, connect(t, "127.0.0.1:0", unready.address))
	require.NoError(t, err)
	assert.Equal(t, unready.address, got)
}

func TestAClientBehindABalancerLeavesAnAuthorityThatFails(t *testing.T) {
	first, second, balancer := startMock(t, &tls.Config{}), startMock(t, &tls.Config{}), listen(t)
	go func() {
		for backend := first; ; backend = second {
			in, err := balancer.Accept()
			if err != nil {
				return
			}
			if out, err := net.Dial("tcp", backend.address); err == nil {
				go func() { _, _ = io.Copy(out, in); _ = out.Close() }()
				go func() { _, _ = io.Copy(in, out); _ = in.Close() }()
			}
		}
	}()
	c := connect(t, balancer.Addr().String())
	first.failing.Store(true)
	_, err := whoAnswers(t, c)
	require.ErrorContains(t, err, "cannot sign")
	assert.Eventually(t, func() bool {
		got, _ := whoAnswers(t, c)
		return got == second.address
	}, 30*time.Second, 10*time.Millisecond)
}

func TestTheDialledNameIsSent(t *testing.T) {
	var sent atomic.Pointer[string]
	m := startMock(t, &tls.Config{VerifyConnection: func(state tls.ConnectionState) error {
		sent.Store(&state.ServerName)
		return nil
	}})
	_, port, _ := net.SplitHostPort(m.address)
	for host, want := range map[string]string{"localhost": "localhost", "127.0.0.1": ""} {
		_, err := whoAnswers(t, connect(t, net.JoinHostPort(host, port)))
		require.NoError(t, err)
		assert.Equal(t, want, *sent.Load())
	}
}

func TestAFailedHandshakeGivesItsCause(t *testing.T) {
	otherCA := startMock(t, &tls.Config{ClientAuth: tls.VerifyClientCertIfGiven, ClientCAs: x509.NewCertPool()}).address
	clockBehind := startMock(t, &tls.Config{ClientAuth: tls.VerifyClientCertIfGiven, ClientCAs: x509.NewCertPool(), Time: func() time.Time { return time.Unix(-1e6, 0) }}).address
	plain := httptest.NewServer(nil)
	defer plain.Close()
	for name, tt := range map[string]struct {
		addresses []string
		kind      errkind.Kind
		text      string
	}{
		"retired CA":              {[]string{otherCA}, errkind.Unauthenticated, "was retired"},
		"retired CA at both":      {[]string{otherCA, otherCA}, errkind.Unauthenticated, "was retired"},
		"retired CA, and one off": {[]string{otherCA, "127.0.0.1:0"}, errkind.Unavailable, "join again"},
		"wrong clock":             {[]string{clockBehind}, errkind.Unavailable, "check the clocks"},
		"no TLS":                  {[]string{plain.Listener.Addr().String()}, errkind.Unavailable, "takes connections, but the TLS handshake failed"},
		"nobody":                  {[]string{"127.0.0.1:0"}, errkind.Unavailable, "cannot reach the authority"},
	} {
		_, err := whoAnswers(t, connect(t, tt.addresses...))
		require.ErrorContains(t, err, tt.text, name)
		assert.Equal(t, tt.kind, errkind.Of(err), name)
	}
}
