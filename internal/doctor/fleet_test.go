package doctor_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/doctor"
)

func TestEachFaultOfAFleetGivesOneFinding(t *testing.T) {
	now := time.Now()
	tests := map[string]func(*doctor.Fleet, *pb.FrontendStatus){
		"": func(*doctor.Fleet, *pb.FrontendStatus) {},
		"authority": func(f *doctor.Fleet, _ *pb.FrontendStatus) {
			f.Status.Warnings = []*pb.Warning{
				{Kind: pb.WarningKind_WARNING_KIND_AUTOSIGN_ALL, Cause: "all is signed", Fix: "use a pattern file"},
				{Kind: pb.WarningKind_WARNING_KIND_CA_EXPIRY, Cause: "the CA ends soon", Fix: "extend it"},
			}
		},
		"clock":               func(f *doctor.Fleet, _ *pb.FrontendStatus) { f.Now = now.Add(-2 * time.Minute) },
		"host-expiry":         func(f *doctor.Fleet, _ *pb.FrontendStatus) { f.Expiring = []string{"web1"} },
		"frontend-connection": func(_ *doctor.Fleet, s *pb.FrontendStatus) { s.Connected, s.SameCrls = false, false },
		"frontend-problem": func(_ *doctor.Fleet, s *pb.FrontendStatus) {
			s.Report = &pb.Report{Problems: []*pb.Problem{{Text: "stuck"}}}
		},
		"frontend-chain":  func(_ *doctor.Fleet, s *pb.FrontendStatus) { s.SameChain = false },
		"frontend-crl":    func(_ *doctor.Fleet, s *pb.FrontendStatus) { s.SameCrls = false },
		"frontend-keys":   func(_ *doctor.Fleet, s *pb.FrontendStatus) { s.SameKeys = false },
		"frontend-clock":  func(_ *doctor.Fleet, s *pb.FrontendStatus) { s.ClockSkew = durationpb.New(-time.Hour) },
		"frontend-expiry": func(_ *doctor.Fleet, s *pb.FrontendStatus) { s.NotAfter = timestamppb.New(now.Add(time.Hour)) },
	}
	for want, damage := range tests {
		frontend := &pb.FrontendStatus{Name: "a", Connected: true, SameChain: true, SameCrls: true, SameKeys: true, NotAfter: timestamppb.New(now.AddDate(1, 0, 0))}
		fleet := doctor.Fleet{Now: now, Status: &pb.StatusResponse{Time: timestamppb.New(now), Frontends: []*pb.FrontendStatus{frontend}}}
		damage(&fleet, frontend)
		faults := ""
		for _, finding := range fleet.Findings() {
			if !finding.OK {
				faults += finding.Check
				assert.NotEmpty(t, finding.Fix, want)
			}
		}
		assert.Equal(t, want, faults)
	}
}

func TestAReplicaIsKeptWhileItMayKnowMoreThanTheAuthority(t *testing.T) {
	tests := map[string]struct {
		warnings []*pb.Warning
		report   *pb.Report
		want     string
	}{
		"behind":        {nil, &pb.Report{Revision: 3}, "move replica.db"},
		"ahead":         {nil, &pb.Report{Revision: 9}, "leave its --dir"},
		"unsettled":     {[]*pb.Warning{{Kind: pb.WarningKind_WARNING_KIND_LOSS}}, nil, "leave its --dir"},
		"CRL held over": {nil, &pb.Report{Problems: []*pb.Problem{{Kind: pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY}}}, "leave its --dir"},
	}
	for name, tt := range tests {
		frontend := &pb.FrontendStatus{Name: "a", Connected: true, SameChain: true, SameKeys: true, Report: tt.report}
		fixes := map[string]string{}
		for _, finding := range (doctor.Fleet{Status: &pb.StatusResponse{Revision: 5, Warnings: tt.warnings, Frontends: []*pb.FrontendStatus{frontend}}}).Findings() {
			fixes[finding.Check] = finding.Fix
		}
		assert.Contains(t, fixes["frontend-crl"], tt.want, name)
	}
}
