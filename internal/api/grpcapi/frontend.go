package grpcapi

import (
	"context"
	"errors"
	"io"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

var historyCheck = finding.Check{
	Code: finding.OtherHistory, Level: finding.Fault, Hold: finding.Blocks,
	Fix: "give the authority its latest data back, or put it back with `fleetpki restore`, which frontends follow",
}

// The FrontendService.

func (s service) Snapshot(_ *pb.SnapshotRequest, stream pb.FrontendService_SnapshotServer) error {
	return s.authority.Feed().Snapshot(stream.Context(), callerOf(stream.Context()), stream.Send)
}

func (s service) Watch(stream pb.FrontendService_WatchServer) error {
	ctx := stream.Context()
	caller := callerOf(ctx)
	first, err := stream.Recv()
	if errors.Is(err, io.EOF) {
		return errkind.Invalid.Errorf("a watch starts with a position")
	}
	if err != nil {
		return err
	}
	// Only the reports of a frontend on this history count.
	if err := s.authority.Feed().CheckPosition(ctx, first.GetAfter()); err != nil {
		problem := historyCheck.Problem(pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY, err)
		s.authority.Feed().Report(caller, &pb.Report{Version: first.GetReport().GetVersion(), Problems: []*pb.Problem{problem}})
		return err
	}
	if err := s.authority.Recovery().OutrunCRLs(ctx, caller, first.GetReport()); err != nil {
		return err
	}
	// The report comes first, or the frontend would for a moment be connected with nothing to hand over.
	s.authority.Feed().Report(caller, first.GetReport())
	defer s.authority.Feed().Attach(caller)()
	go func() {
		for message, err := stream.Recv(); err == nil; message, err = stream.Recv() {
			s.authority.Feed().Report(caller, message.GetReport())
		}
	}()
	if first.GetReportsOnly() {
		<-ctx.Done()
		return ctx.Err()
	}
	return s.authority.Feed().Follow(ctx, caller, first, stream.Send)
}

func (s service) HandOver(stream pb.FrontendService_HandOverServer) error {
	if err := s.authority.Recovery().HandOver(stream.Context(), callerOf(stream.Context()), stream); err != nil {
		return err
	}
	return stream.SendAndClose(&pb.HandOverResponse{})
}

func (s service) GetHost(ctx context.Context, r *pb.GetHostRequest) (*pb.GetHostResponse, error) {
	host, err := s.authority.Host(ctx, r.GetName())
	return &pb.GetHostResponse{Host: host}, err
}

func (s service) Submit(ctx context.Context, r *pb.SubmitRequest) (*pb.SubmitResponse, error) {
	return &pb.SubmitResponse{}, s.authority.Submit(ctx, callerOf(ctx).Forwarding(r.GetSource()), r.GetName(), r.GetCsr())
}

func (s service) Offer(ctx context.Context, r *pb.OfferRequest) (*pb.OfferResponse, error) {
	results, err := s.authority.Offer(ctx, callerOf(ctx), r.GetKeys())
	return &pb.OfferResponse{Results: results}, err
}

func (s service) RequestKeys(ctx context.Context, r *pb.RequestKeysRequest) (*pb.RequestKeysResponse, error) {
	return s.authority.RequestKeys(ctx, callerOf(ctx), r.GetRequests())
}

func (s service) CertifyListener(ctx context.Context, r *pb.CertifyListenerRequest) (*pb.CertifyListenerResponse, error) {
	cert, err := s.authority.CertifyListener(ctx, callerOf(ctx), r.GetCsr())
	if err != nil {
		return nil, err
	}
	return &pb.CertifyListenerResponse{Certificate: cert.Raw}, nil
}

func (s service) CertifyCompiler(ctx context.Context, r *pb.CertifyCompilerRequest) (*pb.CertifyCompilerResponse, error) {
	cert, err := s.authority.CertifyCompiler(ctx, callerOf(ctx), r.GetCsr())
	if err != nil {
		return nil, err
	}
	return &pb.CertifyCompilerResponse{Certificate: cert.Raw}, nil
}

func (s service) QueueReload(ctx context.Context, r *pb.QueueReloadRequest) (*pb.QueueReloadResponse, error) {
	ahead, err := s.authority.Feed().QueueReload(ctx, callerOf(ctx), r.GetLeave())
	return &pb.QueueReloadResponse{Ahead: ahead}, err
}

func (s service) RenewHost(ctx context.Context, r *pb.RenewHostRequest) (*pb.RenewHostResponse, error) {
	cert, err := s.authority.RenewHost(ctx, callerOf(ctx).Forwarding(r.GetSource()), r.GetCertificate())
	if err != nil {
		return nil, err
	}
	return &pb.RenewHostResponse{Certificate: cert.Raw}, nil
}

func (s service) CheckIn(ctx context.Context, r *pb.CheckInRequest) (*pb.CheckInResponse, error) {
	return s.authority.CheckIn(ctx, callerOf(ctx).Forwarding(r.GetSource()), r)
}

func (s service) EnrolMinion(ctx context.Context, r *pb.EnrolMinionRequest) (*pb.EnrolMinionResponse, error) {
	return s.authority.EnrolMinion(ctx, callerOf(ctx).Forwarding(r.GetSource()), r)
}

func (s service) AnswerOCSP(ctx context.Context, r *pb.AnswerOCSPRequest) (*pb.AnswerOCSPResponse, error) {
	response, err := s.authority.AnswerOCSP(ctx, callerOf(ctx).Forwarding(r.GetSource()), r.GetRequest())
	return &pb.AnswerOCSPResponse{Response: response}, err
}

func (s service) RegisterMaster(ctx context.Context, r *pb.RegisterMasterRequest) (*pb.RegisterMasterResponse, error) {
	return s.authority.SaltMasters().Register(ctx, callerOf(ctx), r)
}

func (s service) ReportSightings(ctx context.Context, r *pb.ReportSightingsRequest) (*pb.ReportSightingsResponse, error) {
	return s.authority.Presence().Report(ctx, callerOf(ctx), r)
}

func (s service) Leave(ctx context.Context, r *pb.LeaveRequest) (*pb.LeaveResponse, error) {
	return s.authority.Leave(ctx, callerOf(ctx).Forwarding(r.GetSource()), r)
}

func (s service) Depart(ctx context.Context, _ *pb.DepartRequest) (*pb.DepartResponse, error) {
	return &pb.DepartResponse{}, s.authority.Depart(ctx, callerOf(ctx))
}
