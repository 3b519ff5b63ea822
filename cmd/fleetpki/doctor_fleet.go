package main

import (
	"context"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/doctor"
)

// settleTime is how long frontends get to take in a change before they count as different.
const settleTime = 3 * time.Second

func doctorFleet(c *cli.Context) error {
	var fleet doctor.Fleet
	if err := asAdmin(c, func(admin pb.AdminServiceClient) error { return examineFleet(c.Context, admin, &fleet) }); err != nil {
		return printDiagnosis(c, []doctor.Finding{{
			Check: "authority", Cause: err.Error(),
			Fix: "see that `fleetpki serve` runs and that --dir is an admin's; to examine a host instead, run `fleetpki doctor puppet` or `fleetpki doctor salt`",
		}})
	}
	return printDiagnosis(c, fleet.Findings())
}

func examineFleet(ctx context.Context, admin pb.AdminServiceClient, fleet *doctor.Fleet) (err error) {
	for deadline := time.Now().Add(settleTime); ; time.Sleep(50 * time.Millisecond) {
		if fleet.Status, err = admin.Status(ctx, &pb.StatusRequest{}); err != nil {
			return err
		}
		if fleet.Now = time.Now(); doctor.Settled(fleet.Status) || fleet.Now.After(deadline) {
			break
		}
	}
	now := fleet.Status.GetTime().AsTime()
	soon := &pb.ListRequest{Kind: pb.Kind_KIND_PUPPET, ExpiresBefore: timestamppb.New(now.Add(doctor.ExpiryHorizon))}
	return eachEntry(ctx, admin, soon, func(e *pb.Entry) error {
		if e.GetNotAfter().AsTime().After(now) {
			fleet.Expiring = append(fleet.Expiring, e.GetName())
		}
		return nil
	})
}
