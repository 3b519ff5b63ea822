package grpcapi_test

import (
	"context"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/fleetpki/fleetpki/internal/api/grpcapi"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/link/listener"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestHealthFailsFromTheSignalToStop(t *testing.T) {
	made := fleettest.StartAuthority(t)
	made.Stop()
	a, err := authority.Open(t.Context(), made.Options)
	require.NoError(t, err)
	defer a.Close()
	port, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	made.GRPCAddress = port.Addr().String()

	signalled, signal := context.WithCancel(t.Context())
	defer signal()
	running, stop := listener.DelayStop(signalled, time.Hour)
	var server sync.WaitGroup
	server.Go(func() { assert.NoError(t, grpcapi.Serve(running, port, a)) })
	defer server.Wait()
	defer stop()

	health := healthpb.NewHealthClient(dial(t, made))
	check := func(service string) healthpb.HealthCheckResponse_ServingStatus {
		reply, err := health.Check(t.Context(), &healthpb.HealthCheckRequest{Service: service})
		require.NoError(t, err)
		return reply.GetStatus()
	}
	assert.Equal(t, healthpb.HealthCheckResponse_SERVING, check(""))
	assert.Equal(t, healthpb.HealthCheckResponse_SERVING, check("fleetpki.v1.FrontendService"))
	_, err = health.Check(t.Context(), &healthpb.HealthCheckRequest{Service: "other"})
	assert.Equal(t, codes.NotFound, status.Code(err))
	signal()
	assert.Equal(t, healthpb.HealthCheckResponse_NOT_SERVING, check(""))
}
