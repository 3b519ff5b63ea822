package grpcapi

import (
	"context"
	"net"
	"time"

	"google.golang.org/grpc"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/listener"
)

const (
	maxRequestSize = 2 << 20
	maxStreams     = 256

	streamWindow, connectionWindow = 64 << 10, 1 << 20
)

var errStopping = errkind.Unavailable.Errorf("the authority is stopping; try again shortly")

// Serve answers on l until ctx ends. It then ends the streams and lets other calls finish.
func Serve(ctx context.Context, l net.Listener, a *authority.Authority, options ...grpc.ServerOption) error {
	server := newServer(ctx, a, options)
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(l) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	impatient := time.AfterFunc(listener.StopTimeout, server.Stop)
	defer impatient.Stop()
	server.GracefulStop()
	return nil
}

func newServer(running context.Context, a *authority.Authority, options []grpc.ServerOption) *grpc.Server {
	g := gate{authority: a, running: running, faults: new(flow.LogQuota)}
	server := grpc.NewServer(append(options,
		grpc.Creds(newCountedTLS(a.GRPCTLSConfig())),
		grpc.InTapHandle(new(unauthenticatedCalls).count),
		grpc.ChainUnaryInterceptor(g.unary),
		grpc.ChainStreamInterceptor(g.stream),
		grpc.MaxRecvMsgSize(maxRequestSize),
		grpc.MaxConcurrentStreams(maxStreams),
		// Fixed windows bound what a client can make us buffer unread. Left alone, gRPC grows them to megabytes.
		grpc.StaticStreamWindowSize(streamWindow),
		grpc.StaticConnWindowSize(connectionWindow),
		grpc.ConnectionTimeout(10*time.Second),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: 30 * time.Second, Timeout: 10 * time.Second, MaxConnectionIdle: 5 * time.Minute}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second}),
		grpc.WaitForHandlers(true),
	)...)
	all := service{authority: a}
	pb.RegisterIdentityServiceServer(server, all)
	pb.RegisterFrontendServiceServer(server, all)
	pb.RegisterAdminServiceServer(server, all)
	pb.RegisterPolicyServiceServer(server, all)
	pb.RegisterBrowseServiceServer(server, all)
	pb.RegisterAuditServiceServer(server, all)
	pb.RegisterCAServiceServer(server, all)
	pb.RegisterBackupServiceServer(server, all)
	healthpb.RegisterHealthServer(server, healthService{authority: a, running: running, server: server})
	reflection.RegisterV1(server)
	return server
}

// service implements fleetpki's own gRPC services.
type service struct {
	pb.UnimplementedIdentityServiceServer
	pb.UnimplementedFrontendServiceServer
	pb.UnimplementedAdminServiceServer
	pb.UnimplementedCAServiceServer
	pb.UnimplementedPolicyServiceServer
	pb.UnimplementedBrowseServiceServer
	pb.UnimplementedAuditServiceServer
	pb.UnimplementedBackupServiceServer
	authority *authority.Authority
}

func (s service) Join(ctx context.Context, r *pb.JoinRequest) (*pb.JoinResponse, error) {
	return s.authority.Join(ctx, callerOf(ctx), r)
}

func (s service) GetAudiences(ctx context.Context, _ *pb.GetAudiencesRequest) (*pb.GetAudiencesResponse, error) {
	audiences, err := s.authority.LoginAudiences(ctx)
	return &pb.GetAudiencesResponse{Audiences: audiences}, err
}

func (s service) Login(ctx context.Context, r *pb.LoginRequest) (*pb.LoginResponse, error) {
	return s.authority.Login(ctx, callerOf(ctx), r)
}

func (s service) Renew(ctx context.Context, _ *pb.RenewRequest) (*pb.RenewResponse, error) {
	return s.authority.Renew(ctx, callerOf(ctx))
}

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
