// Package saltkey shows the authority's Salt keys as a master's pki_dir would
// hold them, and decides on them in the terms of salt-key and the wheel
// functions key.*: patterns, directories and the include options.
package saltkey

import (
	"context"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

// Authority is the part of the admin API that this package calls, on behalf of one caller.
type Authority interface {
	// List sends entries a page at a time, with those of one name together.
	List(ctx context.Context, request *pb.ListRequest, send func([]*pb.Entry) error) error
	Masters(ctx context.Context) (*pb.ListMastersResponse, error)
	Accept(ctx context.Context, selection *pb.Selection) (*pb.Decision, error)
	Reject(ctx context.Context, selection *pb.Selection) (*pb.Decision, error)
	Revoke(ctx context.Context, selection *pb.Selection) (*pb.Decision, error)
	Clean(ctx context.Context, selection *pb.Selection) (*pb.Decision, error)
}

// Remote returns the authority behind a gRPC client.
func Remote(admin pb.AdminServiceClient) Authority { return remote{admin} }

type remote struct{ admin pb.AdminServiceClient }

func (r remote) List(ctx context.Context, request *pb.ListRequest, send func([]*pb.Entry) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := r.admin.List(ctx, request)
	if err != nil {
		return err
	}
	return rpc.EachPage(stream, func(page *pb.ListResponse) error { return send(page.GetEntries()) })
}

func (r remote) Masters(ctx context.Context) (*pb.ListMastersResponse, error) {
	return r.admin.ListMasters(ctx, &pb.ListMastersRequest{})
}

func (r remote) Accept(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	reply, err := r.admin.Accept(ctx, &pb.AcceptRequest{Selection: selection})
	return reply.GetDecision(), err
}

func (r remote) Reject(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	reply, err := r.admin.Reject(ctx, &pb.RejectRequest{Selection: selection})
	return reply.GetDecision(), err
}

func (r remote) Revoke(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	reply, err := r.admin.Revoke(ctx, &pb.RevokeRequest{Selection: selection})
	return reply.GetDecision(), err
}

func (r remote) Clean(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	reply, err := r.admin.Clean(ctx, &pb.CleanRequest{Selection: selection})
	return reply.GetDecision(), err
}
