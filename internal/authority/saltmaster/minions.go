package saltmaster

import (
	"cmp"
	"context"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/salt/idlist"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

const minionPage, maxExamples = 2000, 3

// Unmoved returns a page of the minions that are not known to hold the newest master_sign key.
func (m *Masters) Unmoved(ctx context.Context, c commit.Caller, after string) (*pb.ListUnmovedResponse, error) {
	if err := c.RequireFullReader(); err != nil {
		return nil, err
	}
	return state.Read(ctx, m.db, func(v *state.View) *pb.ListUnmovedResponse { return unmoved(v, after) })
}

func unmoved(v *state.View, after string) *pb.ListUnmovedResponse {
	signing, page := v.MasterSigning(), &pb.ListUnmovedResponse{}
	wanted, _ := keystore.ParseKey([]byte(cmp.Or(signing.GetNextKey(), signing.GetPublicKey()))) // Without a key, nobody holds it.
	ids := v.NamesInRange(state.Range{States: []pb.State{pb.State_STATE_ACCEPTED}, After: after, Limit: minionPage})
	v.PrefetchSeen(pb.Kind_KIND_SALT, ids)
	for _, id := range ids {
		proof := v.LastSeen(pb.Kind_KIND_SALT, id, state.AcceptedKey(v.Minion(id)).GetIdentity()).GetSigning()
		switch about := proof.GetKeyIdentity() == wanted.Identity; {
		// What a minion said before the last step back may no longer be so.
		case proof == nil, !about && !proof.GetHolds(), about && proof.GetTime().AsTime().Before(signing.GetRotated().AsTime()):
			page.Unknown = append(page.Unknown, id)
		case about && proof.GetHolds():
			page.Moved++
		default:
			page.NotMoved = append(page.NotMoved, id)
		}
	}
	if len(ids) == minionPage {
		page.Next = ids[minionPage-1]
	}
	return page
}

// checkMoved fails if the master_sign key has been rotated, and a minion in one of the scopes is not known to have followed.
func checkMoved(v *state.View, scopes []idlist.Scope, consequence string) error {
	if v.MasterSigning().GetRotated() == nil {
		return nil
	}
	var examples []string
	count := 0
	for after, more := "", true; more; more = after != "" {
		page := unmoved(v, after)
		for _, id := range slices.Concat(page.GetNotMoved(), page.GetUnknown()) {
			if !slices.ContainsFunc(scopes, func(s idlist.Scope) bool { return s.Has(id) }) {
				continue
			}
			if count++; count <= maxExamples {
				examples = append(examples, display.Name(id))
			}
		}
		after = page.GetNext()
	}
	if count == 0 {
		return nil
	}
	return errkind.Conflict.Errorf("some minions are not known to hold the newest master_sign key (%d, such as %s), and %s; apply the state that `%s` prints, clean those that are gone, or pass --force",
		count, strings.Join(examples, ", "), consequence, command(rotateCommand, "state"))
}
