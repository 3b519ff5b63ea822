package cli

import (
	"testing"

	"github.com/stretchr/testify/assert"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

func TestStatusHidesNothingThatAnEarlierAuthorityReports(t *testing.T) {
	status := &pb.StatusResponse{
		Warnings:  []*pb.Warning{{Cause: "the CA ends soon", Fix: "extend it"}},
		Frontends: []*pb.FrontendStatus{{Name: "salt1", Report: &pb.Report{Problems: []*pb.Problem{{Text: "the disk is full"}}}}},
	}
	assert.Equal(t, []healthFindingJSON{{
		Code: "authority-version", Subject: "authority", Level: "unknown", Fix: "upgrade fleetpki there, and restart it",
		Cause: "its release keeps no list of findings; it reports: the CA ends soon; extend it; salt1: the disk is full",
	}}, newStatusJSON(status).Findings)

	assert.Empty(t, newStatusJSON(&pb.StatusResponse{HostExpiry: &pb.HostExpiry{}}).Findings)
}
