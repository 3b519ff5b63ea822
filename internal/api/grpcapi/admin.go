package grpcapi

import (
	"context"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// The AdminService.

func (s service) List(r *pb.ListRequest, stream pb.AdminService_ListServer) error {
	return s.authority.List(stream.Context(), callerOf(stream.Context()), r, func(entries []*pb.Entry) error {
		page := &pb.ListResponse{Filtered: true}
		for _, e := range entries {
			if e.GetUnknown() == "" {
				page.Entries = append(page.Entries, e)
			} else {
				page.PassedOver = append(page.PassedOver, e)
			}
		}
		return stream.Send(page)
	})
}

func (s service) Show(ctx context.Context, r *pb.ShowRequest) (*pb.ShowResponse, error) {
	return s.authority.Show(ctx, callerOf(ctx), r)
}

func (s service) Sign(ctx context.Context, r *pb.SignRequest) (*pb.SignResponse, error) {
	decision, err := s.authority.Sign(ctx, callerOf(ctx), r)
	return &pb.SignResponse{Decision: decision}, err
}

func (s service) Accept(ctx context.Context, r *pb.AcceptRequest) (*pb.AcceptResponse, error) {
	if text := r.GetPublicKey(); text != "" {
		decision, err := s.authority.Preseed(ctx, callerOf(ctx), r.GetSelection(), text)
		return &pb.AcceptResponse{Decision: decision}, err
	}
	decision, err := s.authority.Accept(ctx, callerOf(ctx), r.GetSelection())
	return &pb.AcceptResponse{Decision: decision}, err
}

func (s service) Reject(ctx context.Context, r *pb.RejectRequest) (*pb.RejectResponse, error) {
	decision, err := s.authority.Reject(ctx, callerOf(ctx), r.GetSelection())
	return &pb.RejectResponse{Decision: decision}, err
}

func (s service) Revoke(ctx context.Context, r *pb.RevokeRequest) (*pb.RevokeResponse, error) {
	decision, err := s.authority.Revoke(ctx, callerOf(ctx), r.GetSelection(), r.GetReason())
	return &pb.RevokeResponse{Decision: decision}, err
}

func (s service) Clean(ctx context.Context, r *pb.CleanRequest) (*pb.CleanResponse, error) {
	if r.GetNotSeen() != nil {
		decision, err := s.authority.CleanUnseen(ctx, callerOf(ctx), r)
		return &pb.CleanResponse{Decision: decision}, err
	}
	decision, err := s.authority.Clean(ctx, callerOf(ctx), r.GetSelection())
	return &pb.CleanResponse{Decision: decision}, err
}

func (s service) Await(r *pb.AwaitRequest, stream pb.AdminService_AwaitServer) error {
	return s.authority.Feed().Await(stream.Context(), callerOf(stream.Context()), r, stream.Send)
}

func (s service) Status(ctx context.Context, r *pb.StatusRequest) (*pb.StatusResponse, error) {
	if r.GetBrowsing() {
		s.authority.Browsing()
	}
	return s.authority.Status(ctx, callerOf(ctx))
}

func (s service) CreateToken(ctx context.Context, r *pb.CreateTokenRequest) (*pb.CreateTokenResponse, error) {
	return s.authority.CreateToken(ctx, callerOf(ctx), r)
}

func (s service) ListTokens(r *pb.ListTokensRequest, stream pb.AdminService_ListTokensServer) error {
	return s.authority.Tokens(stream.Context(), callerOf(stream.Context()), r.GetAll(), func(tokens []*pb.TokenInfo) error {
		return stream.Send(&pb.ListTokensResponse{Tokens: tokens})
	})
}

func (s service) RevokeToken(ctx context.Context, r *pb.RevokeTokenRequest) (*pb.RevokeTokenResponse, error) {
	return s.authority.RevokeToken(ctx, callerOf(ctx), r.GetId())
}

func (s service) CountExpiries(ctx context.Context, _ *pb.CountExpiriesRequest) (*pb.CountExpiriesResponse, error) {
	return s.authority.CountExpiries(ctx, callerOf(ctx))
}

func (s service) Export(r *pb.ExportRequest, stream pb.AdminService_ExportServer) error {
	return s.authority.Export(stream.Context(), callerOf(stream.Context()), r.GetKind(), stream.Send)
}

func (s service) ImportMinions(ctx context.Context, r *pb.ImportMinionsRequest) (*pb.ImportMinionsResponse, error) {
	return s.authority.ImportMinions(ctx, callerOf(ctx), r)
}

func (s service) ListMasters(ctx context.Context, _ *pb.ListMastersRequest) (*pb.ListMastersResponse, error) {
	return s.authority.SaltMasters().List(ctx, callerOf(ctx))
}

func (s service) OrderMaster(ctx context.Context, r *pb.OrderMasterRequest) (*pb.OrderMasterResponse, error) {
	return &pb.OrderMasterResponse{}, s.authority.SaltMasters().Order(ctx, callerOf(ctx), r)
}

func (s service) RotateSigning(ctx context.Context, r *pb.RotateSigningRequest) (*pb.RotateSigningResponse, error) {
	return s.authority.SaltMasters().Rotate(ctx, callerOf(ctx), r)
}

func (s service) ListUnmoved(ctx context.Context, r *pb.ListUnmovedRequest) (*pb.ListUnmovedResponse, error) {
	return s.authority.SaltMasters().Unmoved(ctx, callerOf(ctx), r.GetAfter())
}

func (s service) ImportMasterSigning(ctx context.Context, r *pb.ImportMasterSigningRequest) (*pb.ImportMasterSigningResponse, error) {
	return s.authority.SaltMasters().ImportSigning(ctx, callerOf(ctx), r)
}

// The CAService.

func (s service) GetChain(ctx context.Context, r *pb.GetChainRequest) (*pb.GetChainResponse, error) {
	chain, err := s.authority.CA().Chain(ctx, callerOf(ctx))
	if err != nil {
		return nil, err
	}
	serials, crls, err := s.authority.Listener().Revoked(ctx, callerOf(ctx))
	if !r.GetWithCrls() {
		crls = nil
	}
	return &pb.GetChainResponse{Chain: chain, RevokedListeners: serials, Crls: crls}, err
}

func (s service) DescribeCA(ctx context.Context, r *pb.DescribeCARequest) (*pb.DescribeCAResponse, error) {
	description, err := s.authority.CA().Describe(ctx, callerOf(ctx), !r.GetWithoutHosts())
	reply := &pb.DescribeCAResponse{Description: description}
	if err == nil && r.GetToRevoke() {
		reply.ToRevoke, err = s.authority.CA().ToRevoke(ctx, callerOf(ctx))
	}
	return reply, err
}

func (s service) RequestCA(ctx context.Context, r *pb.RequestCARequest) (*pb.RequestCAResponse, error) {
	csr, err := s.authority.CA().Request(callerOf(ctx), r)
	return &pb.RequestCAResponse{Csr: csr}, err
}

func (s service) ExtendCA(ctx context.Context, r *pb.ExtendCARequest) (*pb.ExtendCAResponse, error) {
	changed, err := s.authority.CA().Extend(ctx, callerOf(ctx), r)
	return &pb.ExtendCAResponse{Changed: changed}, err
}

func (s service) RotateCA(ctx context.Context, r *pb.RotateCARequest) (*pb.RotateCAResponse, error) {
	changed, err := s.authority.CA().Rotate(ctx, callerOf(ctx), r)
	return &pb.RotateCAResponse{Changed: changed}, err
}

func (s service) InstallCRLs(ctx context.Context, r *pb.InstallCRLsRequest) (*pb.InstallCRLsResponse, error) {
	changed, err := s.authority.CA().InstallCRLs(ctx, callerOf(ctx), r.GetCrls())
	return &pb.InstallCRLsResponse{Changed: changed}, err
}

func (s service) ForgetAuthority(ctx context.Context, r *pb.ForgetAuthorityRequest) (*pb.ForgetAuthorityResponse, error) {
	changed, err := s.authority.Cluster().Forget(ctx, callerOf(ctx), r.GetName())
	return &pb.ForgetAuthorityResponse{Changed: changed}, err
}

// The AuditService.

func (s service) Trail(r *pb.TrailRequest, stream pb.AuditService_TrailServer) error {
	return s.authority.Trail(stream.Context(), callerOf(stream.Context()), r, func(items []*pb.HistoryItem) error {
		return stream.Send(&pb.TrailResponse{Items: items})
	})
}

func (s service) Verify(ctx context.Context, r *pb.VerifyRequest) (*pb.VerifyResponse, error) {
	return s.authority.Verify(ctx, callerOf(ctx), r.GetAnchor())
}

// The BackupService.

func (s service) Dump(_ *pb.DumpRequest, stream pb.BackupService_DumpServer) error {
	return s.authority.Dump(stream.Context(), callerOf(stream.Context()), stream.Send)
}

func (s service) ListLosses(ctx context.Context, r *pb.ListLossesRequest) (*pb.ListLossesResponse, error) {
	return s.authority.Recovery().Losses(ctx, callerOf(ctx), r)
}

func (s service) Settle(ctx context.Context, r *pb.SettleRequest) (*pb.SettleResponse, error) {
	return s.authority.Recovery().Settle(ctx, callerOf(ctx), r)
}

// The PolicyService.

func (s service) GetPolicy(ctx context.Context, _ *pb.GetPolicyRequest) (*pb.GetPolicyResponse, error) {
	text, err := s.authority.Admission().PolicyText(ctx, callerOf(ctx))
	return &pb.GetPolicyResponse{Text: text}, err
}

func (s service) SetPolicy(ctx context.Context, r *pb.SetPolicyRequest) (*pb.SetPolicyResponse, error) {
	previous, err := s.authority.Admission().SetPolicy(ctx, callerOf(ctx), r.GetText(), r.GetDryRun())
	return &pb.SetPolicyResponse{Previous: previous}, err
}

func (s service) Explain(ctx context.Context, r *pb.ExplainRequest) (*pb.ExplainResponse, error) {
	explanations, err := s.authority.Admission().Explain(ctx, callerOf(ctx), r.GetName())
	return &pb.ExplainResponse{Explanations: explanations}, err
}

func (s service) Amend(ctx context.Context, r *pb.AmendRequest) (*pb.AmendResponse, error) {
	return s.authority.Admission().Amend(ctx, callerOf(ctx), r)
}

// The BrowseService.

func (s service) FindHosts(ctx context.Context, r *pb.FindHostsRequest) (*pb.FindHostsResponse, error) {
	return s.authority.FindHosts(ctx, callerOf(ctx), r)
}

func (s service) GetHosts(ctx context.Context, r *pb.GetHostsRequest) (*pb.GetHostsResponse, error) {
	return s.authority.GetHosts(ctx, callerOf(ctx), r)
}

func (s service) FindEvents(ctx context.Context, r *pb.FindEventsRequest) (*pb.FindEventsResponse, error) {
	return s.authority.FindEvents(ctx, callerOf(ctx), r)
}
