package authority

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/state"
)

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

func TestARevocationThatNoCRLHoldsIsAFault(t *testing.T) {
	dir, passed := t.TempDir(), time.Duration(0)
	err := InitDir(t.Context(), dir)
	require.NoError(t, err)
	opts := Options{Dir: dir, Now: func() time.Time { return time.Now().Add(passed) }}
	require.NoError(t, WhileStopped(t.Context(), opts, func(a *Authority, admin Caller) error {
		findings := func() []*pb.HealthFinding {
			status, err := a.Status(t.Context(), admin)
			require.NoError(t, err)
			return status.GetFindings()
		}
		// This is as far as a revocation gets while the key does not sign.
		_, err := a.commit.Change(t.Context(), commit.Itself, func(tx *state.Tx) error {
			require.Positive(t, tx.RevokeAll(pb.Role_ROLE_ADMIN, localAdmin, 0))
			return nil
		})
		require.NoError(t, err)
		passed = time.Minute
		require.Len(t, findings(), 1)
		assert.Equal(t, "crl-unsigned", findings()[0].GetCode())

		_, err = a.Revoke(t.Context(), Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "alice"}}, &pb.Selection{Targets: []*pb.Target{{Name: localAdmin, Kind: pb.Kind_KIND_ADMIN}}}, 0)
		assert.Empty(t, findings())
		return err
	}))
}

func TestLaterChangesDoNotExcuseACompilerThatLacksACRL(t *testing.T) {
	dir, passed := t.TempDir(), time.Duration(0)
	err := InitDir(t.Context(), dir)
	require.NoError(t, err)
	opts := Options{Dir: dir, Now: func() time.Time { return time.Now().Add(passed) }}
	require.NoError(t, WhileStopped(t.Context(), opts, func(a *Authority, _ Caller) error {
		_, err := a.Revoke(t.Context(), Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "alice"}}, &pb.Selection{Targets: []*pb.Target{{Name: localAdmin, Kind: pb.Kind_KIND_ADMIN}}}, 0)
		require.NoError(t, err)
		level := func() pb.Level {
			status, frontend := soundFrontend()
			status.Frontends = []*pb.FrontendStatus{frontend}
			status.Revision, err = a.commit.Change(t.Context(), commit.Itself, func(tx *state.Tx) error {
				tx.PutMaster(&pb.Master{Frontend: "another"})
				return nil
			})
			require.NoError(t, err)
			frontend.Report.Revision = status.GetRevision()
			found, err := state.Read(t.Context(), a.db, func(v *state.View) []*pb.HealthFinding { return a.fleetFindings(v, status) })
			require.NoError(t, err)
			require.Len(t, found, 1)
			return found[0].GetLevel()
		}
		assert.Equal(t, pb.Level_LEVEL_WARNING, level())
		passed = time.Minute
		assert.Equal(t, pb.Level_LEVEL_FAULT, level())
		return nil
	}))
}
