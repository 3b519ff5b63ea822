package grpcapi

import (
	"context"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
)

type auditService struct {
	pb.UnimplementedAuditServiceServer
	authority *authority.Authority
}

func (s auditService) Trail(r *pb.TrailRequest, stream pb.AuditService_TrailServer) error {
	return s.authority.Trail(stream.Context(), callerOf(stream.Context()), r, func(items []*pb.HistoryItem) error {
		return stream.Send(&pb.TrailResponse{Items: items})
	})
}

func (s auditService) Verify(ctx context.Context, r *pb.VerifyRequest) (*pb.VerifyResponse, error) {
	return s.authority.Verify(ctx, callerOf(ctx), r.GetAnchor())
}
