package grpcapi

import (
	"context"

	"google.golang.org/grpc"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/listener"
)

// healthService gives the answer of /readyz, for the server and for each of its services.
type healthService struct {
	healthpb.UnimplementedHealthServer
	authority *authority.Authority
	running   context.Context
	server    *grpc.Server
}

func (s healthService) Check(ctx context.Context, r *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
	if _, known := s.server.GetServiceInfo()[r.GetService()]; !known && r.GetService() != "" {
		return nil, errkind.NotFound.Errorf("no such service; leave its name out")
	}
	status := healthpb.HealthCheckResponse_NOT_SERVING
	if s.running.Err() == nil && !listener.Stopping(s.running) && s.authority.Ready(ctx) {
		status = healthpb.HealthCheckResponse_SERVING
	}
	return &healthpb.HealthCheckResponse{Status: status}, nil
}
