package saltmaster

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/salt/idlist"
	"github.com/fleetpki/fleetpki/internal/state"
)

var orderDetails = map[pb.MasterOrder]string{signOrder: "to have its master's key signed", rekeyOrder: "to have a new key signed for its master"}

// Order allows a frontend one more signature. Nobody can take that back, so it is for an unlimited admin.
func (m *Masters) Order(ctx context.Context, c commit.Caller, r *pb.OrderMasterRequest) error {
	if err := c.RequireFullAdmin(); err != nil {
		return err
	}
	name, detail := r.GetFrontend(), orderDetails[r.GetOrder()]
	if detail == "" {
		return errkind.Invalid.Errorf("this authority does not know that order; upgrade it")
	}
	m.feed.AwaitRedials(ctx)
	var rotated *timestamppb.Timestamp
	if err := m.db.View(ctx, func(v *state.View) error {
		rotated = v.MasterSigning().GetRotated()
		master, err := m.reachable(v, name)
		if err != nil || r.GetOrder() != rekeyOrder {
			return err
		}
		return m.checkRekey(v, name, master, r.GetForce())
	}); err != nil {
		return err
	}
	if err := m.EnsureSigning(ctx, c); err != nil {
		return err
	}
	_, err := m.commit.Change(ctx, c, func(tx *state.Tx) error {
		held := cmp.Or(tx.Master(name), &pb.Master{Frontend: name})
		if !proto.Equal(rotated, tx.MasterSigning().GetRotated()) || r.GetOrder() == rekeyOrder && !isSigned(held) {
			return errMeanwhile
		}
		if held.GetOrder() != r.GetOrder() {
			held.Order = r.GetOrder()
			tx.PutMaster(held)
			tx.Log(&pb.Event{Action: pb.Action_ACTION_MASTER_PERMITTED, Kind: pb.Kind_KIND_FRONTEND, Name: name, Detail: detail})
		}
		return nil
	})
	return err
}

// status returns nil for a name that is no frontend's.
func (m *Masters) status(v *state.View, frontend string) *pb.FrontendStatus {
	statuses := m.feed.Statuses(v)
	if i := slices.IndexFunc(statuses, func(s *pb.FrontendStatus) bool { return s.GetName() == frontend }); i >= 0 {
		return statuses[i]
	}
	return nil
}

// reachable returns what a frontend sees of its master, and fails unless it would act on an order now.
func (m *Masters) reachable(v *state.View, frontend string) (*pb.SaltMasterStatus, error) {
	status, name := m.status(v, frontend), display.Name(frontend)
	switch master := status.GetReport().GetSaltMaster(); {
	case status == nil:
		return nil, errkind.NotFound.Errorf("no frontend is named %s; `fleetpki status` lists them", name)
	case !status.GetConnected():
		return nil, errkind.Conflict.Errorf("the frontend %s is not connected; start it", name)
	case !master.GetTakesOrders():
		return nil, errkind.Conflict.Errorf("the frontend %s has no Salt master, or is of an earlier release; start it with --salt-config, or upgrade it", name)
	default:
		return master, nil
	}
}

// checkRekey fails if a minion might not follow the master to a new key. To do that, it has to verify the key's signature.
func (m *Masters) checkRekey(v *state.View, frontend string, master *pb.SaltMasterStatus, force bool) error {
	held, name := v.Master(frontend), display.Name(frontend)
	switch {
	case !isSigned(held):
		return errkind.Conflict.Errorf("the key of the master beside %s is not signed, so a new one would lock its minions out; run `%s`, and have the master and its minions use signatures first",
			name, command("sign", frontend))
	case master.GetRekeyObstacle() != "":
		return errkind.Conflict.Errorf("the master beside %s cannot be given a new key: %s", name, master.GetRekeyObstacle())
	case v.MasterSigning().GetNextKey() != "":
		return errkind.Conflict.Errorf("the master_sign key is being replaced, so not every minion would trust a new key; first run `%s`, or `abandon`", command(rotateCommand, "activate"))
	case force:
		return nil
	}
	for _, other := range v.LiveMasters(m.clock.Now()) {
		if other.GetFrontend() != frontend && other.GetIdentity() == held.GetIdentity() {
			return errkind.Conflict.Errorf("the master beside %s shares its key with that beside %s, which minions that are attached to both at once depend on; "+
				"pass --force, and if there are such minions, copy the new pair to the other master and run `%s`", name, display.Name(other.GetFrontend()), command("sign", other.GetFrontend()))
		}
	}
	return checkMoved(v, []idlist.Scope{master.GetScope()}, "a new key would lock them out")
}
