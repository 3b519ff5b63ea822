package authority

import (
	"context"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/skim"
	"github.com/fleetpki/fleetpki/internal/state"
)

// CountExpiries counts the signed hosts that the caller covers, by the month in
// which their latest certificates end. One that cannot be read counts as expired.
func (a *Authority) CountExpiries(ctx context.Context, c Caller) (*pb.CountExpiriesResponse, error) {
	if err := c.require(pb.Role_ROLE_ADMIN); err != nil {
		return nil, err
	}
	reply, now, byMonth := &pb.CountExpiriesResponse{}, a.now(), map[time.Time]uint64{}
	signed := state.Range{States: []pb.State{pb.State_STATE_SIGNED}, Limit: listPage}
	err := eachPage(ctx, a.db, signed, (*state.View).Hosts, (*pb.Host).GetName, c.covers, func(hosts []*pb.Host) error {
		for _, host := range hosts {
			if end, ok := skim.NotAfter(host.GetCertificate()); !ok || now.After(end) {
				reply.Expired++
			} else {
				byMonth[time.Date(end.Year(), end.Month(), 1, 0, 0, 0, 0, time.UTC)]++
			}
		}
		return ctx.Err()
	})
	for _, start := range slices.SortedFunc(maps.Keys(byMonth), time.Time.Compare) {
		reply.Months = append(reply.Months, &pb.MonthCount{Start: timestamppb.New(start), Hosts: byMonth[start]})
	}
	return reply, err
}
