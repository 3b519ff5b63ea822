package authority

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/presence"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

var actionVerbs = map[pb.KeyAction]string{
	pb.KeyAction_KEY_ACTION_ACCEPT: "accept", pb.KeyAction_KEY_ACTION_REJECT: "reject", pb.KeyAction_KEY_ACTION_DELETE: "delete",
}

// keyRequest is one request of a Salt master's automation. Its key is the zero one if it names none.
type keyRequest struct {
	offer
	action pb.KeyAction
	master admission.Master
	// called is the identity of the accepted key for which the other masters were asked.
	called string
}

// RequestKeys decides, by the policy's rules for masters, what the automation of a frontend's Salt master
// asks for. A request that is refused does not stop the others.
func (a *Authority) RequestKeys(ctx context.Context, c Caller, asked []*pb.KeyRequest) (*pb.RequestKeysResponse, error) {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return nil, err
	}
	if len(asked) > maxOffers {
		return nil, errkind.Invalid.Errorf("one call takes %d requests at most; send them in batches", maxOffers)
	}
	config, frontend := a.settings(), c.Grant.GetName()
	if err := config.Limiter.AllowOffers(frontend, a.now()); err != nil {
		return nil, err
	}
	requests, lists := make([]*keyRequest, len(asked)), config.SaltLists()
	for i, r := range asked {
		requests[i] = newKeyRequest(r, frontend, lists)
	}
	roll, err := a.callRoll(ctx, frontend, requests)
	if err != nil {
		return nil, err
	}
	reply := &pb.RequestKeysResponse{Results: make([]*pb.KeyResult, len(requests))}
	reply.Revision, err = a.commit.Change(ctx, c, func(tx *state.Tx) error {
		for i, r := range requests {
			events, refusal := len(tx.Events()), r.refusal
			if refusal == nil {
				refusal = r.apply(tx, a.gate, roll)
			}
			reply.Results[i] = &pb.KeyResult{Changed: len(tx.Events()) > events}
			if refusal != nil {
				event := commit.Refusal(pb.Kind_KIND_SALT, r.id, fmt.Errorf("cannot %s the key of %.255q: %w", cmp.Or(actionVerbs[r.action], "change"), r.id, refusal))
				tx.PutRefusal(c.Actor(), event)
				reply.Results[i].Refusal = event.GetDetail()
			}
		}
		return nil
	})
	return reply, err
}

func newKeyRequest(r *pb.KeyRequest, frontend string, lists admission.SaltLists) *keyRequest {
	o := offer{id: r.GetId(), refusal: keystore.CheckID(r.GetId())}
	if r.GetPublicKey() != "" {
		o = newOffer(r.GetId(), []byte(r.GetPublicKey()), lists)
	} else if o.refusal == nil {
		_, o.autorejected = lists.Judge(o.id)
	}
	return &keyRequest{offer: o, action: r.GetAction(), master: admission.Master{Frontend: frontend, Unannounced: r.GetUnannounced()}}
}

// callRoll asks the other masters about the minions that would lose their accepted keys, unless that is refused anyway.
func (a *Authority) callRoll(ctx context.Context, frontend string, requests []*keyRequest) (presence.Roll, error) {
	ids, err := state.Read(ctx, a.db, func(v *state.View) (ids []string) {
		for _, r := range requests {
			if identity := r.ends(v.Minion(r.id)); r.refusal == nil && identity != "" {
				if _, err := a.gate.CheckRemoval(v, r.master, r.id); err == nil {
					r.called, ids = identity, append(ids, r.id)
				}
			}
		}
		return ids
	})
	if err != nil || len(ids) == 0 {
		return presence.Roll{}, err
	}
	return a.presence.CallRoll(ctx, frontend, ids)
}

// ends returns the identity of the accepted key, if the request would do away with that.
func (r *keyRequest) ends(minion *pb.Minion) string {
	accepted, named := state.AcceptedKey(minion).GetIdentity(), r.key.Identity
	if r.action == pb.KeyAction_KEY_ACTION_ACCEPT {
		if named == "" || named == accepted {
			return ""
		}
	} else if named != "" && named != accepted {
		return ""
	}
	return accepted
}

// apply writes nothing unless it succeeds.
func (r *keyRequest) apply(tx *state.Tx, gate *admission.Gate, roll presence.Roll) error {
	minion := tx.Minion(r.id)
	claims := state.Claims(minion)
	var next keystore.Claims
	switch r.action {
	case pb.KeyAction_KEY_ACTION_ACCEPT:
		return r.accept(tx, gate, roll)
	case pb.KeyAction_KEY_ACTION_DELETE:
		// The accepted key takes the others with it. One that it replaced would else stay, as a revocation.
		if r.ends(minion) == "" {
			next = slices.DeleteFunc(slices.Clone(claims), r.names)
		}
	case pb.KeyAction_KEY_ACTION_REJECT:
		if !slices.ContainsFunc(claims, r.names) {
			return errors.New("the authority has no such key; `fleetpki list --all` shows those that it has")
		}
		next = slices.Clone(claims)
		for i := range next {
			if r.names(next[i]) {
				next[i].State = keystore.Rejected
			}
		}
	default:
		return errors.New("this authority does not know that request; upgrade it")
	}
	if slices.Equal(next, claims) {
		return nil
	}
	detail, err := r.checkRemoval(&tx.View, gate, roll)
	if err != nil {
		return err
	}
	before := len(tx.Events())
	err = admission.PutKeys(tx, tx.WithClaims(r.id, minion, next), "")
	for _, event := range tx.Events()[before:] {
		event.Detail = detail
	}
	return err
}

func (r *keyRequest) names(claim keystore.Claim) bool {
	return r.key.Identity == "" || r.key.Identity == claim.Identity
}

func (r *keyRequest) checkRemoval(v *state.View, gate *admission.Gate, roll presence.Roll) (detail string, err error) {
	if detail, err = gate.CheckRemoval(v, r.master, r.id); err != nil {
		return "", err
	}
	switch r.ends(v.Minion(r.id)) {
	case "":
		return detail, nil
	case r.called:
		return detail, roll.CheckAbsent(r.id)
	default:
		return "", errors.New("its key or the policy changed just now; try again")
	}
}

// accept takes a key in place of an accepted one for a deletion and an acceptance, which is what salt-cloud means by it.
func (r *keyRequest) accept(tx *state.Tx, gate *admission.Gate, roll presence.Roll) error {
	minion, o, facts := tx.Minion(r.id), r.offer, r.master
	if o.key.Identity == "" {
		claims, err := state.Claims(minion).Accept("")
		if err != nil {
			return err
		}
		waiting, _ := claims.Accepted()
		if o.key, err = keystore.ParseKey([]byte(waiting.Text)); err != nil {
			return err
		}
	}
	if o.autorejected && state.AcceptedKey(minion).GetIdentity() != o.key.Identity {
		return errors.New("the authority's autoreject list has this id; have an admin decide")
	}
	if facts.Replaces = r.ends(minion) != ""; facts.Replaces {
		if _, err := r.checkRemoval(&tx.View, gate, roll); err != nil {
			return fmt.Errorf("the id has another key, which stays, as %w", err)
		}
	}
	return o.install(tx, gate, facts)
}
