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
		{Kind: pb.ProblemKind_PROBLEM_KIND_PUPPET_MIRROR, Text: "the ssldir is full"},
		{Kind: pb.ProblemKind_PROBLEM_KIND_SALT_MIRROR, Text: "the pki_dir is full"},
	}
	tests := []struct {
		name     string
		report   *pb.Report
		sameCRLs bool
		want     string
	}{
		{"the change is on its way", &pb.Report{Revision: 6}, false, "^it has not received the change$"},
		{"the CRL is on its way", &pb.Report{Revision: 7, CrlGeneration: 2}, false, "^it does not serve the new CRL yet$"},
		{"the compiler lacks the CRL", &pb.Report{Revision: 7, CrlGeneration: 2}, true, "on its compiler; the ssldir is full$"},
		{"the master has the key", &pb.Report{Revision: 7, CrlGeneration: 3, SaltRevision: new(uint64(6))}, true, "loop_interval; the pki_dir is full$"},
		{"in force", &pb.Report{Revision: 7, CrlGeneration: 3}, true, "^$"},
	}
	for _, tt := range tests {
		tt.report.Problems = problems
		status := &pb.FrontendStatus{Connected: true, SameCrls: tt.sameCRLs, Report: tt.report}
		assert.Regexp(t, tt.want, whyBehind(status, revision, generation), tt.name)
	}
}
