package grpcapi

import (
	"context"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
)

type backupService struct {
	pb.UnimplementedBackupServiceServer
	authority *authority.Authority
}

func (s backupService) Dump(_ *pb.DumpRequest, stream pb.BackupService_DumpServer) error {
	return s.authority.Dump(stream.Context(), callerOf(stream.Context()), stream.Send)
}

func (s backupService) ListLosses(ctx context.Context, r *pb.ListLossesRequest) (*pb.ListLossesResponse, error) {
	return s.authority.Losses(ctx, callerOf(ctx), r)
}

func (s backupService) Settle(ctx context.Context, r *pb.SettleRequest) (*pb.SettleResponse, error) {
	return s.authority.Settle(ctx, callerOf(ctx), r)
}
