package cli

import (
	"errors"
	"flag"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

func TestLargeDecisionKeepsWhatWasDoneBeforeAnOutage(t *testing.T) {
	outage := errors.New("the authority went away")
	var sizes []int
	v := verb{call: func(_ *cli.Context, _ pb.AdminServiceClient, selection *pb.Selection) (decided, error) {
		if sizes = append(sizes, len(selection.GetTargets())); len(sizes) == 3 {
			return nil, outage
		}
		outcomes := make([]*pb.Outcome, len(selection.GetTargets()))
		return &pb.SignResponse{Decision: &pb.Decision{Outcomes: outcomes, Revision: uint64(len(sizes))}}, nil
	}}
	c := cli.NewContext(&cli.App{}, &flag.FlagSet{}, nil)

	decision, err := v.send(c, nil, &plan{targets: slices.Repeat([]*pb.Target{{Name: "web1"}}, 2500)})

	require.ErrorIs(t, err, outage)
	require.ErrorContains(t, err, "stopped after 2000 of 2500")
	assert.Equal(t, []int{1000, 1000, 500}, sizes)
	assert.Len(t, decision.GetOutcomes(), 2000)
	assert.EqualValues(t, 2, decision.GetRevision())
}
