package grpcapi

import (
	"context"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

func (s frontendService) RegisterMaster(ctx context.Context, r *pb.RegisterMasterRequest) (*pb.RegisterMasterResponse, error) {
	return s.authority.RegisterMaster(ctx, callerOf(ctx), r.GetPublicKey())
}

func (s adminService) ListMasters(ctx context.Context, _ *pb.ListMastersRequest) (*pb.ListMastersResponse, error) {
	return s.authority.Masters(ctx, callerOf(ctx))
}

func (s adminService) ImportMasterSigning(ctx context.Context, r *pb.ImportMasterSigningRequest) (*pb.ImportMasterSigningResponse, error) {
	return s.authority.ImportMasterSigning(ctx, callerOf(ctx), r)
}
