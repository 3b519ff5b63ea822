package grpcapi

import (
	"context"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
)

type identityService struct {
	pb.UnimplementedIdentityServiceServer
	authority *authority.Authority
}

func (s identityService) Join(ctx context.Context, r *pb.JoinRequest) (*pb.JoinResponse, error) {
	return s.authority.Join(ctx, callerOf(ctx), r)
}

func (s identityService) Renew(ctx context.Context, _ *pb.RenewRequest) (*pb.RenewResponse, error) {
	return s.authority.Renew(ctx, callerOf(ctx))
}
