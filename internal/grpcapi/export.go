package grpcapi

import pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"

func (s adminService) Export(r *pb.ExportRequest, stream pb.AdminService_ExportServer) error {
	return s.authority.Export(stream.Context(), callerOf(stream.Context()), r.GetKind(), stream.Send)
}
