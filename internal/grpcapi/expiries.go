package grpcapi

import (
	"context"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

func (s adminService) CountExpiries(ctx context.Context, _ *pb.CountExpiriesRequest) (*pb.CountExpiriesResponse, error) {
	return s.authority.CountExpiries(ctx, callerOf(ctx))
}
