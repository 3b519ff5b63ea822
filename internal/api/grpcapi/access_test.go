package grpcapi_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func dial(t *testing.T, a *fleettest.Authority, cert ...tls.Certificate) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient(a.GRPCAddress, grpc.WithTransportCredentials(credentials.NewTLS(a.TLS(cert...))))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// call sends an empty message to any method, and returns the code of the first answer.
func call(t *testing.T, conn *grpc.ClientConn, method string) codes.Code {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, method)
	if err == nil {
		_ = stream.SendMsg(&emptypb.Empty{})
		err = stream.RecvMsg(&emptypb.Empty{})
	}
	return status.Code(err)
}

func methods(service *grpc.ServiceDesc) []string {
	var all []string
	for _, m := range service.Methods {
		all = append(all, fmt.Sprintf("/%s/%s", service.ServiceName, m.MethodName))
	}
	for _, s := range service.Streams {
		all = append(all, fmt.Sprintf("/%s/%s", service.ServiceName, s.StreamName))
	}
	return all
}

// The methods come from the service descriptions, so a new one is covered at once.
func TestEachRoleReachesOnlyItsOwnService(t *testing.T) {
	a := fleettest.StartAuthority(t)
	_, frontendDir := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"})
	deciding, forwarding := methods(&pb.AdminService_ServiceDesc), methods(&pb.FrontendService_ServiceDesc)
	renew, unlisted := []string{pb.IdentityService_Renew_FullMethodName}, []string{healthpb.Health_Watch_FullMethodName}

	for name, tt := range map[string]struct {
		conn    *grpc.ClientConn
		allowed []string
	}{
		"anyone": {dial(t, a), nil},
		// It bears the name of an admin, which must count for nothing.
		"agent":    {dial(t, a, a.Enrol("local")), nil},
		"frontend": {dial(t, a, fleettest.Credentials(t, frontendDir, pb.Role_ROLE_FRONTEND)), slices.Concat(forwarding, renew)},
		"admin":    {dial(t, a, fleettest.Credentials(t, a.Dir, pb.Role_ROLE_ADMIN)), slices.Concat(deciding, renew)},
	} {
		for _, method := range slices.Concat(deciding, forwarding, renew, unlisted) {
			code := call(t, tt.conn, method)
			denied := code == codes.PermissionDenied || code == codes.Unauthenticated
			assert.Equal(t, !slices.Contains(tt.allowed, method), denied, "%s calling %s got %s", name, method, code)
		}
		assert.Equal(t, codes.OK, call(t, tt.conn, healthpb.Health_Check_FullMethodName), name)
	}
}

// A method that is added to any service is refused to a viewer, until it is listed here as one that changes nothing.
func TestAViewerOnlyReads(t *testing.T) {
	a := fleettest.StartAuthority(t)
	_, dir := a.Join(&pb.Grant{Role: pb.Role_ROLE_VIEWER, Name: "auditor"})
	cert := fleettest.Credentials(t, dir, pb.Role_ROLE_ADMIN)
	conn, reached := dial(t, a, cert), []string{}
	for _, service := range []*grpc.ServiceDesc{
		&pb.AdminService_ServiceDesc, &pb.BrowseService_ServiceDesc, &pb.PolicyService_ServiceDesc, &pb.AuditService_ServiceDesc,
		&pb.CAService_ServiceDesc, &pb.BackupService_ServiceDesc, &pb.FrontendService_ServiceDesc,
	} {
		for _, method := range methods(service) {
			if call(t, conn, method) != codes.PermissionDenied {
				reached = append(reached, path.Base(method))
			}
		}
	}
	assert.ElementsMatch(t, strings.Fields(`List Show Await Status CountExpiries ListUnmoved ListMasters FindHosts GetHosts FindEvents
		GetPolicy Explain Trail Verify GetChain DescribeCA ListLosses`), reached)

	assert.False(t, ca.SubjectOf(cert.Leaf).HasCLIAuth(), "a Puppet Server would take it for an admin")
	a.Enrol("web1")
	for method, path := range map[string]string{http.MethodDelete: "certificate_status/web1", http.MethodPost: "certificate_renewal", http.MethodPut: "clean"} {
		assert.Equal(t, http.StatusForbidden, a.Puppet(cert).Do(method, path, []byte(`{"certnames":["web1"]}`)).Status, path)
	}
}

func TestCertificateOfAnotherCACallsNothing(t *testing.T) {
	a, other := fleettest.StartAuthority(t), fleettest.StartAuthority(t)
	conn := dial(t, a, fleettest.Credentials(t, other.Dir, pb.Role_ROLE_ADMIN))
	assert.Equal(t, codes.Unavailable, call(t, conn, pb.AdminService_Status_FullMethodName))
}

func TestRevocationEndsAnOpenStream(t *testing.T) {
	a := fleettest.StartAuthority(t)
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"})
	watch, err := pb.NewFrontendServiceClient(conn).Watch(t.Context())
	require.NoError(t, err)
	require.NoError(t, watch.Send(&pb.WatchRequest{}))
	_, err = watch.Recv()
	require.NoError(t, err)

	_, err = a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: "fe1", Kind: pb.Kind_KIND_FRONTEND}}}})
	require.NoError(t, err)
	for err == nil {
		_, err = watch.Recv()
	}
	assert.Equal(t, errkind.Unauthenticated, errkind.Of(err), "%v", err)
}

func TestOnlyTheAuthorityPassesForIt(t *testing.T) {
	a := fleettest.StartAuthority(t)
	frontend, frontendDir := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "localhost", AltNames: []string{"127.0.0.1"}})
	key := fleettest.NewKey(t)
	csr, err := keyfile.Request(key)
	require.NoError(t, err)
	served, err := pb.NewFrontendServiceClient(frontend).CertifyListener(t.Context(), &pb.CertifyListenerRequest{Csr: csr})
	require.NoError(t, err)
	issuers := fleettest.Credentials(t, a.Dir, pb.Role_ROLE_ADMIN).Certificate[1:]

	for name, cert := range map[string]tls.Certificate{
		"agent":             a.Enrol("localhost"),
		"frontend":          fleettest.Credentials(t, frontendDir, pb.Role_ROLE_FRONTEND),
		"frontend's server": {Certificate: [][]byte{served.GetCertificate()}, PrivateKey: key},
	} {
		t.Run(name, func(t *testing.T) {
			cert.Certificate = slices.Concat(cert.Certificate[:1], issuers)
			var calls atomic.Int32
			impostor := grpc.NewServer(grpc.Creds(credentials.NewServerTLSFromCert(&cert)), grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error {
				calls.Add(1)
				return nil
			}))
			port, err := net.Listen("tcp", "127.0.0.1:0")
			require.NoError(t, err)
			go func() { _ = impostor.Serve(port) }()
			defer impostor.Stop()

			admin, err := client.Open(a.Dir, pb.Role_ROLE_ADMIN, []string{port.Addr().String()})
			require.NoError(t, err)
			defer admin.Close()
			_, err = pb.NewAdminServiceClient(admin).Status(t.Context(), &pb.StatusRequest{})
			require.ErrorContains(t, err, "is not the authority")
			assert.Zero(t, calls.Load())
		})
	}
}

func TestUnauthenticatedClientsCannotHoldManyCallsOpen(t *testing.T) {
	a := fleettest.StartAuthority(t)
	conn := dial(t, a)
	ctx, release := context.WithCancel(t.Context())
	defer release()
	for range 32 {
		// Each call sends its headers, and then never its message.
		_, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true}, pb.IdentityService_Join_FullMethodName)
		require.NoError(t, err)
	}
	assert.Equal(t, codes.ResourceExhausted, call(t, conn, pb.IdentityService_Join_FullMethodName))
	_, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
	require.NoError(t, err, "admins are not held up")

	release()
	require.Eventually(t, func() bool { return call(t, conn, healthpb.Health_Check_FullMethodName) == codes.OK }, time.Minute, 10*time.Millisecond)
}
