package feed

import (
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/flow"
)

func TestAStragglerIsGivenOnlyWhatHoldsItBack(t *testing.T) {
	const revision, generation = 7, 3
	problems := []*pb.Problem{
		{Kind: pb.ProblemKind_PROBLEM_KIND_DRIFT, Text: "a key was put back"},
		{Kind: pb.ProblemKind_PROBLEM_KIND_PUPPET_MIRROR, Text: "an old CA is there"},
		{Kind: pb.ProblemKind_PROBLEM_KIND_PUPPET_MIRROR, Text: "it waits its turn", Hold: pb.Hold_HOLD_DELAYS},
		{Kind: pb.ProblemKind_PROBLEM_KIND_SALT_MIRROR, Text: "the disk is full", Hold: pb.Hold_HOLD_BLOCKS},
		{Kind: pb.ProblemKind_PROBLEM_KIND_SALT_MASTER, Text: "the master is down", Hold: pb.Hold_HOLD_BLOCKS},
	}
	const (
		all          = pb.Enforcement_ENFORCEMENT_UNSPECIFIED
		certificates = pb.Enforcement_ENFORCEMENT_CERTIFICATES
		files        = pb.Enforcement_ENFORCEMENT_SALT_FILES
	)
	salt := func(files uint64) *pb.Report {
		return &pb.Report{Revision: 7, CrlGeneration: 3, SaltRevision: new(uint64(6)), SaltFilesRevision: &files}
	}
	earlier := &pb.Report{Revision: 7, CrlGeneration: 3, SaltRevision: new(uint64(7))}
	tests := []struct {
		name     string
		by       pb.Enforcement
		report   *pb.Report
		sameCRLs bool
		want     string
		blocked  bool
	}{
		{"the change is on its way", all, &pb.Report{Revision: 6}, false, "^it has not received the change$", false},
		{"the CRL is on its way", all, &pb.Report{Revision: 7, CrlGeneration: 2}, false, "^it does not serve the new CRL yet$", false},
		{"the compiler lacks the CRL", all, &pb.Report{Revision: 7, CrlGeneration: 2}, true, "on its compiler; it waits its turn$", false},
		{"the master has the key", files, salt(6), true, "has not reached its Salt master; the disk is full$", true},
		{"the master has its old session key", all, salt(7), true, "its session key; the master is down$", true},
		{"salt-key asks for no more than the files", files, salt(7), true, "^$", false},
		{"a certificate is nothing to the master", certificates, salt(6), true, "^$", false},
		{"the master has a new session key", all, &pb.Report{Revision: 7, CrlGeneration: 3, SaltRevision: new(uint64(7)), SaltMaster: &pb.SaltMasterStatus{}}, true, "^$", false},
		{"an earlier release saw only the dropfile go", all, earlier, true, "nobody knows .*; upgrade fleetpki on that machine$", true},
		{"that is as much as salt-key asks", files, earlier, true, "^$", false},
		{"and nothing to a certificate", certificates, earlier, true, "^$", false},
		{"in force", all, &pb.Report{Revision: 7, CrlGeneration: 3}, true, "^$", false},
	}
	for _, tt := range tests {
		tt.report.Problems = problems
		got := goal{revision: revision, generation: generation, by: tt.by}.straggler(&pb.FrontendStatus{Connected: true, SameCrls: tt.sameCRLs, Report: tt.report})
		assert.Regexp(t, tt.want, got.GetReason(), tt.name)
		assert.Equal(t, tt.blocked, got.GetBlocked(), tt.name)
	}
}

func soundFrontend() (*pb.StatusResponse, *pb.FrontendStatus) {
	now := time.Now()
	return &pb.StatusResponse{Time: timestamppb.New(now), Revision: 5}, &pb.FrontendStatus{
		Name: "a", Connected: true, SameChain: true, SameCrls: true, SameKeys: true, NotAfter: timestamppb.New(now.AddDate(1, 0, 0)),
		Report: &pb.Report{Revision: 5, CrlGeneration: 2},
	}
}

func TestEachFaultOfAFrontendIsFound(t *testing.T) {
	tests := []struct {
		want   string
		waited time.Duration
		damage func(*pb.FrontendStatus)
	}{
		{"", time.Hour, func(*pb.FrontendStatus) {}},
		{"fault frontend-connection", 0, func(s *pb.FrontendStatus) { s.Connected, s.SameCrls = false, false }},
		{"fault frontend-chain", 0, func(s *pb.FrontendStatus) { s.SameChain = false }},
		{"fault frontend-crl", 0, func(s *pb.FrontendStatus) { s.SameCrls = false }},
		{"fault frontend-keys", 0, func(s *pb.FrontendStatus) { s.SameKeys = false }},
		{"fault frontend-clock", 0, func(s *pb.FrontendStatus) { s.ClockSkew = durationpb.New(-time.Hour) }},
		{"fault frontend-expiry", 0, func(s *pb.FrontendStatus) { s.NotAfter = timestamppb.New(time.Now().Add(time.Hour)) }},
		{"warning not-in-force", time.Second, func(s *pb.FrontendStatus) { s.Report.Revision, s.SameKeys = 4, false }},
		{"fault not-in-force, fault frontend-keys", time.Minute, func(s *pb.FrontendStatus) { s.Report.Revision, s.SameKeys = 4, false }},
		{"fault not-in-force", time.Minute, func(s *pb.FrontendStatus) { s.Report.CrlGeneration = 1 }},
		{"fault not-in-force", time.Minute, func(s *pb.FrontendStatus) {
			s.Report.SaltRevision, s.Report.SaltMaster = new(uint64(4)), &pb.SaltMasterStatus{Alive: true}
		}},
		{"unknown frontend-version", 0, func(s *pb.FrontendStatus) { s.Report.SaltRevision = new(uint64(5)) }},
	}
	for _, tt := range tests {
		status, frontend := soundFrontend()
		tt.damage(frontend)
		var got []string
		for _, found := range frontendFindings(status, frontend, 2, tt.waited) {
			got = append(got, display.Word(found.GetLevel())+" "+found.GetCode())
			assert.Equal(t, "a", found.GetSubject())
			assert.NotEmpty(t, found.GetFix(), found.GetCode())
		}
		assert.Equal(t, tt.want, strings.Join(got, ", "))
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
		assert.Contains(t, replicaFix(&pb.StatusResponse{Revision: 5, Warnings: tt.warnings}, tt.report), tt.want, name)
	}
}

func TestAFrontendSpeaksOnlyForItself(t *testing.T) {
	report := &pb.Report{Problems: []*pb.Problem{
		{Finding: &pb.HealthFinding{Code: "salt-drift", Subject: "another", Level: pb.Level_LEVEL_WARNING}},
		{Finding: &pb.HealthFinding{Code: "any text\nat all", Level: 99}},
		{Text: "the disk is full"},
	}}
	vetReport("a", report)
	var got []string
	for _, problem := range report.GetProblems() {
		require.Equal(t, "a", problem.GetFinding().GetSubject())
		got = append(got, display.Word(problem.GetFinding().GetLevel())+" "+problem.GetFinding().GetCode())
	}
	assert.Equal(t, []string{"warning salt-drift", "fault frontend-problem", "fault frontend-problem"}, got)
	assert.Equal(t, "the disk is full", report.GetProblems()[2].GetFinding().GetCause())
}

func TestAwaitLooksAgainOnceTheLastStragglerHasReportedOrAfterAPause(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := &Feed{board: board{rows: map[string]*frontendRow{}, news: &flow.Signal{}}}
		report := func(name string, revision uint64) {
			f.board.update(name, func(row *frontendRow) { row.report = &pb.Report{Revision: revision} })
			synctest.Wait()
		}
		await := func(revision uint64) (looks *atomic.Bool) {
			looks, reported := &atomic.Bool{}, f.board.changed.Next()
			go func() {
				looks.Store(f.awaitNews(t.Context(), goal{revision: revision}, []*pb.Straggler{{Name: "a"}, {Name: "b"}}, reported, nil, time.Second) == nil)
			}()
			return looks
		}
		looks := await(1)
		report("b", 1)
		assert.False(t, looks.Load())
		report("a", 1)
		assert.True(t, looks.Load())

		looks = await(2)
		time.Sleep(time.Minute)
		assert.False(t, looks.Load(), "nothing has changed")
		report("a", 2)
		time.Sleep(time.Second)
		synctest.Wait()
		assert.True(t, looks.Load())
	})
}
