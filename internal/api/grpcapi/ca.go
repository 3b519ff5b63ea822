package grpcapi

import (
	"context"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
)

type caService struct {
	pb.UnimplementedCAServiceServer
	authority *authority.Authority
}

func (s caService) GetChain(ctx context.Context, r *pb.GetChainRequest) (*pb.GetChainResponse, error) {
	chain, err := s.authority.Chain(ctx, callerOf(ctx))
	if err != nil {
		return nil, err
	}
	serials, crls, err := s.authority.RevokedListeners(ctx, callerOf(ctx))
	if !r.GetWithCrls() {
		crls = nil
	}
	return &pb.GetChainResponse{Chain: chain, RevokedListeners: serials, Crls: crls}, err
}

func (s caService) DescribeCA(ctx context.Context, r *pb.DescribeCARequest) (*pb.DescribeCAResponse, error) {
	description, err := s.authority.DescribeCA(ctx, callerOf(ctx))
	reply := &pb.DescribeCAResponse{Description: description}
	if err == nil && r.GetToRevoke() {
		reply.ToRevoke, err = s.authority.ToRevoke(ctx, callerOf(ctx))
	}
	return reply, err
}

func (s caService) RequestCA(ctx context.Context, r *pb.RequestCARequest) (*pb.RequestCAResponse, error) {
	csr, err := s.authority.RequestCA(callerOf(ctx), r)
	return &pb.RequestCAResponse{Csr: csr}, err
}

func (s caService) ExtendCA(ctx context.Context, r *pb.ExtendCARequest) (*pb.ExtendCAResponse, error) {
	changed, err := s.authority.ExtendCA(ctx, callerOf(ctx), r)
	return &pb.ExtendCAResponse{Changed: changed}, err
}

func (s caService) RotateCA(ctx context.Context, r *pb.RotateCARequest) (*pb.RotateCAResponse, error) {
	changed, err := s.authority.RotateCA(ctx, callerOf(ctx), r)
	return &pb.RotateCAResponse{Changed: changed}, err
}

func (s caService) InstallCRLs(ctx context.Context, r *pb.InstallCRLsRequest) (*pb.InstallCRLsResponse, error) {
	changed, err := s.authority.InstallCRLs(ctx, callerOf(ctx), r.GetCrls())
	return &pb.InstallCRLsResponse{Changed: changed}, err
}

func (s caService) ForgetAuthority(ctx context.Context, r *pb.ForgetAuthorityRequest) (*pb.ForgetAuthorityResponse, error) {
	changed, err := s.authority.ForgetAuthority(ctx, callerOf(ctx), r.GetName())
	return &pb.ForgetAuthorityResponse{Changed: changed}, err
}
