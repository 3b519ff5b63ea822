package cli

import (
	"cmp"
	"context"
	"time"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/cli/doctor"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

// settleTime outlasts the seconds for which the authority takes a change to be on its way.
const settleTime = 4 * time.Second

func doctorFleet(c *cli.Context) error {
	if dir, ok := frontendDir(c); ok {
		return doctorFrontend(c, dir)
	}
	var status *pb.StatusResponse
	if err := asAdmin(c, func(admin pb.AdminServiceClient) (err error) {
		status, err = settledStatus(c.Context, admin)
		return err
	}); err != nil {
		cause, fix := errkind.CauseAndFix(err)
		fix = cmp.Or(fix, "see that `fleetpki serve` runs, and its database if it has one, and that --dir is an admin's")
		return printDiagnosis(c, []doctor.Finding{{
			Check: "authority", Cause: cause, Fix: fix + "; to examine a host instead, run `fleetpki doctor puppet` or `fleetpki doctor salt`",
		}})
	}
	return printDiagnosis(c, doctor.Fleet(status, time.Now()))
}

func settledStatus(ctx context.Context, admin pb.AdminServiceClient) (*pb.StatusResponse, error) {
	for deadline := time.Now().Add(settleTime); ; time.Sleep(50 * time.Millisecond) {
		status, err := admin.Status(ctx, &pb.StatusRequest{})
		if err != nil || doctor.Settled(status) || time.Now().After(deadline) {
			return status, err
		}
	}
}

func doctorFrontend(c *cli.Context, dir datadir.Dir) error {
	for deadline := time.Now().Add(settleTime); ; time.Sleep(50 * time.Millisecond) {
		own, failure := askFrontend(c, dir)
		if failure != nil {
			return printDiagnosis(c, doctor.Verdicts(failure))
		}
		// A frontend cannot tell for how long a change has been on its way.
		if found := own.GetFindings(); len(found) == 0 || found[0].GetCode() != finding.NotInForce || time.Now().After(deadline) {
			return printDiagnosis(c, doctor.Frontend(own))
		}
	}
}
