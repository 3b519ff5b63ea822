package client

import (
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

func TestACallThatFreesNamesIsNotRepeated(t *testing.T) {
	port, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := grpc.NewServer()
	healthpb.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(port) }()
	defer server.Stop()
	healthy, err := grpc.NewClient(port.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	defer healthy.Close()

	for method, want := range map[string]int{
		pb.AdminService_Revoke_FullMethodName: 2,
		pb.AdminService_Clean_FullMethodName:  1,
		pb.AdminService_Reject_FullMethodName: 1,
	} {
		f, calls := &failover{authorities: []*grpc.ClientConn{healthy, healthy}}, 0
		err := f.invoke(t.Context(), method, func(*grpc.ClientConn) error {
			calls++
			return status.Error(codes.Unavailable, "killed in mid-call")
		})
		assert.Equal(t, codes.Unavailable, status.Code(err), method)
		assert.Equal(t, want, calls, method)
	}
}
