package grpcapi

import (
	"context"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

func (s adminService) ImportMinions(ctx context.Context, r *pb.ImportMinionsRequest) (*pb.ImportMinionsResponse, error) {
	return s.authority.ImportMinions(ctx, callerOf(ctx), r)
}
