package authority

import (
	"context"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

const maxOffers = 500

// offer is one key that a minion showed to a master, or why it is none.
type offer struct {
	id      string
	key     keystore.Key
	refusal error
	verdict listVerdict
}

func newOffer(id string, text []byte, lists saltLists) offer {
	o := offer{id: id, refusal: keystore.CheckID(id)}
	if o.refusal == nil {
		o.key, o.refusal = keystore.ParseKey(text)
		o.verdict = lists.judge(id)
	}
	return o
}

// Offer records the keys that minions showed to a frontend's master, in one
// transaction. A bad one is refused alone.
func (a *Authority) Offer(ctx context.Context, c Caller, keys []*pb.OfferedKey) ([]*pb.OfferResult, error) {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return nil, err
	}
	if len(keys) > maxOffers {
		return nil, errkind.Invalid.Errorf("one call offers %d keys at most; send them in batches", maxOffers)
	}
	if err := a.settings().limiter.allowOffers(c.Grant.GetName(), a.now()); err != nil {
		return nil, err
	}
	offers, lists := make([]offer, len(keys)), a.loadSaltLists()
	for i, key := range keys {
		offers[i] = newOffer(string(key.GetId()), key.GetText(), lists)
	}
	// The key comes from a minion: the frontend only passes it on.
	minion := Caller{Peer: c.Peer, Frontend: c.Grant.GetName()}
	results := make([]*pb.OfferResult, len(offers))
	_, err := a.commit.Change(ctx, minion, func(tx *state.Tx) error {
		for i, o := range offers {
			if o.refusal == nil {
				o.refusal = a.takeOffer(tx, o, minion.Frontend)
			}
			results[i] = &pb.OfferResult{}
			if o.refusal != nil {
				event := commit.Refusal(pb.Kind_KIND_SALT, o.id, o.refusal)
				tx.PutRefusal(minion.Actor(), event)
				results[i].Refusal, results[i].Retry = event.GetDetail(), errkind.Of(o.refusal) == errkind.Exhausted
			}
		}
		return nil
	})
	return results, err
}

func (a *Authority) takeOffer(tx *state.Tx, o offer, frontend string) error {
	old := tx.Minion(o.id)
	claims, err := state.Claims(old).Offer(o.key)
	if err != nil {
		return err
	}
	next := tx.WithClaims(o.id, old, claims)
	key := state.FindKey(next, o.key.Identity)
	if err := a.settings().limiter.checkKeyRoom(tx, key.GetState(), old, next); err != nil {
		return err
	}
	events := state.KeyEvents(old, next)
	if frontend != "" && !slices.Contains(key.GetSeenBy(), frontend) {
		key.SeenBy = append(slices.Clip(key.GetSeenBy()), frontend)
		if len(events) == 0 {
			events = append(events, state.KeyEvent(pb.Action_ACTION_OFFERED, o.id, key, "already "+display.Word(key.GetState())))
		}
	}
	if len(events) > 0 {
		tx.PutMinion(next)
	}
	for _, event := range events {
		tx.Log(event)
	}
	return a.applyLists(tx, o)
}
