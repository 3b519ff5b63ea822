package authority

import (
	"testing"

	"github.com/stretchr/testify/assert"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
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
		got := goal{revision, generation, tt.by}.straggler(&pb.FrontendStatus{Connected: true, SameCrls: tt.sameCRLs, Report: tt.report})
		assert.Regexp(t, tt.want, got.GetReason(), tt.name)
		assert.Equal(t, tt.blocked, got.GetBlocked(), tt.name)
	}
}
