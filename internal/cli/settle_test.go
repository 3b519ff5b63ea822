package cli

import (
	"context"
	"errors"
	"flag"
	"io"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/urfave/cli/v2"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/finding"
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

// oneMember is the status of a fleet whose frontend "stolen" was revoked, and is listed only as forgotten.
type oneMember struct{ pb.AdminServiceClient }

func (oneMember) Status(context.Context, *pb.StatusRequest, ...grpc.CallOption) (*pb.StatusResponse, error) {
	return &pb.StatusResponse{Frontends: []*pb.FrontendStatus{{Name: "fe1", Connected: true, NotAfter: timestamppb.Now()}, {Name: "stolen"}}}, nil
}

func TestOnlyItsNameRedoesALossThatIsInDoubt(t *testing.T) {
	for name, want := range map[string][]string{"": {"1", "3"}, "unproved": {"2"}, "planted": {"4"}} {
		service := &pagedLosses{losses: []*pb.ReportedLoss{
			{Id: "1", Name: "minion", Kind: pb.Kind_KIND_SALT, State: pb.State_STATE_REVOKED, Frontends: []string{"fe1"}},
			{Id: "2", Name: "unproved", Kind: pb.Kind_KIND_PUPPET, State: pb.State_STATE_REVOKED, Frontends: []string{"fe1"}},
			{Id: "3", Name: "web1", Kind: pb.Kind_KIND_PUPPET, State: pb.State_STATE_SIGNED, Frontends: []string{"stolen", "fe1"}},
			{Id: "4", Name: "planted", Kind: pb.Kind_KIND_SALT, State: pb.State_STATE_ACCEPTED, Frontends: []string{"stolen"}},
		}}
		flags := flag.NewFlagSet("settle", flag.ContinueOnError)
		flags.Bool("redo", true, "")
		flags.Bool("all", name == "", "")
		app := cli.NewApp()
		app.ErrWriter = io.Discard
		s := &settlement{c: cli.NewContext(app, flags, nil), service: service, deciding: true}
		incomplete, err := s.awaitHandOvers(oneMember{})
		require.NoError(t, errors.Join(incomplete, err))
		require.NoError(t, s.run(name))
		require.Equal(t, want, service.settled)
		require.Equal(t, name == "", len(s.refusals) == 2)
	}
}

// fullFrontend is an authority whose one frontend cannot store the new epoch.
type fullFrontend struct {
	pb.AdminServiceClient
	asked int
}

func (f *fullFrontend) Status(context.Context, *pb.StatusRequest, ...grpc.CallOption) (*pb.StatusResponse, error) {
	f.asked++
	report := &pb.Report{MoreLosses: 1, Problems: []*pb.Problem{{Kind: pb.ProblemKind_PROBLEM_KIND_DISK, Text: "free some space"}}}
	return &pb.StatusResponse{Frontends: []*pb.FrontendStatus{{Name: "fe1", Connected: true, Report: report}}}, nil
}

func TestSettleDoesNotWaitForAFullDisk(t *testing.T) {
	admin, s := &fullFrontend{}, &settlement{c: cli.NewContext(cli.NewApp(), nil, nil)}
	incomplete, err := s.awaitHandOvers(admin)
	require.NoError(t, err)
	require.ErrorContains(t, incomplete, "free some space")
	require.Equal(t, 1, admin.asked)
}

// silentFrontend is an authority with one frontend that is not handing over.
type silentFrontend struct {
	pb.AdminServiceClient
	status *pb.FrontendStatus
}

func (f silentFrontend) Status(context.Context, *pb.StatusRequest, ...grpc.CallOption) (*pb.StatusResponse, error) {
	return &pb.StatusResponse{Frontends: []*pb.FrontendStatus{f.status}}, nil
}

func TestSettleIsCompleteOnlyOnceEveryFrontendHasHandedOver(t *testing.T) {
	for _, tt := range []struct {
		name, code          string
		connected, complete bool
	}{
		{name: "away since the restore", code: finding.HandOver},
		{name: "newer than the backup", code: finding.Forgotten},
		{name: "of a release that cannot", code: finding.HandOver, connected: true},
		{name: "away after it has", code: "puppet-drift", complete: true},
	} {
		report := &pb.Report{Problems: []*pb.Problem{{Text: "the reason", Finding: &pb.HealthFinding{Code: tt.code}}}}
		s := &settlement{c: cli.NewContext(cli.NewApp(), nil, nil)}
		incomplete, err := s.awaitHandOvers(silentFrontend{status: &pb.FrontendStatus{Name: "fe1", Connected: tt.connected, Report: report}})
		require.NoError(t, err)
		if tt.complete {
			require.NoError(t, incomplete, tt.name)
		} else {
			require.ErrorContains(t, incomplete, "the reason", tt.name)
		}
	}
}
