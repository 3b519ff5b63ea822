package main

import (
	"context"
	"flag"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/urfave/cli/v2"
	"google.golang.org/grpc"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// pagedLosses lists one loss to a page, and notes which are settled.
type pagedLosses struct {
	pb.BackupServiceClient
	losses  []*pb.ReportedLoss
	settled []string
}

func (p *pagedLosses) ListLosses(_ context.Context, r *pb.ListLossesRequest, _ ...grpc.CallOption) (*pb.ListLossesResponse, error) {
	for _, l := range p.losses {
		if l.GetId() > r.GetAfter() && (r.GetName() == "" || r.GetName() == l.GetName()) {
			return &pb.ListLossesResponse{Losses: []*pb.ReportedLoss{l}, More: 1}, nil
		}
	}
	return &pb.ListLossesResponse{}, nil
}

func (p *pagedLosses) Settle(_ context.Context, r *pb.SettleRequest, _ ...grpc.CallOption) (*pb.SettleResponse, error) {
	p.settled = append(p.settled, r.GetIds()...)
	return &pb.SettleResponse{}, nil
}

func TestOnlyItsNameRedoesARevocationThatNoCRLProves(t *testing.T) {
	for name, want := range map[string][]string{"": {"1", "3"}, "unproved": {"2"}} {
		service := &pagedLosses{losses: []*pb.ReportedLoss{
			{Id: "1", Name: "minion", Kind: pb.Kind_KIND_SALT, State: pb.State_STATE_REVOKED},
			{Id: "2", Name: "unproved", Kind: pb.Kind_KIND_PUPPET, State: pb.State_STATE_REVOKED},
			{Id: "3", Name: "web1", Kind: pb.Kind_KIND_PUPPET, State: pb.State_STATE_SIGNED},
		}}
		flags := flag.NewFlagSet("settle", flag.ContinueOnError)
		flags.Bool("redo", true, "")
		flags.Bool("all", name == "", "")
		s := &settlement{c: cli.NewContext(cli.NewApp(), flags, nil), service: service, deciding: true}
		require.NoError(t, s.run(name))
		require.Equal(t, want, service.settled)
		require.Len(t, s.refusals, len(want)-1)
	}
}
