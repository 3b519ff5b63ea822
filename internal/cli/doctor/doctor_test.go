package doctor

import (
	"testing"

	"github.com/stretchr/testify/assert"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

func TestUnprovenNamesWhatNoFindingDoes(t *testing.T) {
	unproven := func(master *pb.SaltMasterStatus, found ...*pb.HealthFinding) (codes []string) {
		for _, f := range Unproven(&pb.OwnStatus{Report: &pb.Report{SaltMaster: master}, Findings: found}) {
			assert.Equal(t, LevelUnknown, f.Level)
			codes = append(codes, f.Check)
		}
		return codes
	}
	starting := &pb.SaltMasterStatus{Alive: true, Unanswered: true, WithoutEngine: true}
	assert.Equal(t, []string{"salt-master-busy", "salt-extension-down"}, unproven(starting))
	assert.Equal(t, []string{"salt-master-busy"}, unproven(starting, &pb.HealthFinding{Code: "salt-extension-down"}))
	assert.Empty(t, unproven(&pb.SaltMasterStatus{Alive: true}))
	assert.Empty(t, unproven(nil))
}
