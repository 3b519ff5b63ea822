package authority

import (
	"cmp"
	"errors"
	"slices"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// saltRule makes a rule of one of keystore's decisions.
func saltRule(decision func(claims keystore.Claims, fingerprint string) (keystore.Claims, error)) rule {
	return func(tx *state.Tx, target *pb.Target) verdict {
		minion := tx.Minion(target.GetName())
		if minion == nil {
			return notFound
		}
		claims, err := decision(state.Claims(minion), target.GetFingerprint())
		if err != nil {
			v := refused(err)
			v.beside = errors.Is(err, keystore.ErrNoKey) || errors.Is(err, keystore.ErrKeyChanged)
			return v
		}
		settled := closeDecided(tx, minion, claims, target.GetFingerprint())
		next := withClaims(tx, minion.GetId(), minion, claims)
		events := keyEvents(minion, next)
		if len(events) == 0 {
			return done(settled, cmp.Or(target.GetFingerprint(), heldFingerprint(claims)), "")
		}
		tx.PutMinion(next)
		for _, event := range events {
			tx.Log(event)
		}
		// When one key wins and others lose, the decision was about the winner.
		about := max(0, slices.IndexFunc(events, func(e *pb.Event) bool { return e.GetAction() == pb.Action_ACTION_ACCEPTED }))
		return done(true, events[about].GetFingerprint(), "")
	}
}

func heldFingerprint(claims keystore.Claims) string {
	if held, ok := claims.Mirror(); ok {
		return keystore.Fingerprint(held.Text)
	}
	return ""
}

// withClaims returns the record for new claims, keeping what old knows of each key.
func withClaims(tx *state.Tx, id string, old *pb.Minion, claims keystore.Claims) *pb.Minion {
	next := &pb.Minion{Id: id}
	for _, claim := range claims {
		was := state.FindKey(old, claim.Identity)
		key := &pb.SaltKey{Identity: claim.Identity, Text: claim.Text, State: state.KeyState(claim.State), Since: was.GetSince(), SeenBy: was.GetSeenBy()}
		if key.GetState() != was.GetState() {
			key.Since = timestamppb.New(tx.Now())
		}
		key.Disputed = was.GetDisputed()
		next.Keys = append(next.Keys, key)
	}
	return next
}

// keyEvents describes the difference between two records of one id.
func keyEvents(old, next *pb.Minion) []*pb.Event {
	var events []*pb.Event
	add := func(action pb.Action, key *pb.SaltKey, detail string) {
		events = append(events, keyEvent(action, next.GetId(), key, detail))
	}
	for _, was := range old.GetKeys() {
		if state.FindKey(next, was.GetIdentity()) == nil {
			add(pb.Action_ACTION_CLEANED, was, "it was "+display.Word(was.GetState()))
		}
	}
	for _, key := range next.GetKeys() {
		switch was := state.FindKey(old, key.GetIdentity()); {
		case key.GetState() == was.GetState():
			if key.GetText() != was.GetText() {
				add(pb.Action_ACTION_RESPELLED, key, "")
			}
		case key.GetState() == pb.State_STATE_ACCEPTED:
			add(pb.Action_ACTION_ACCEPTED, key, "")
		case key.GetState() == pb.State_STATE_DENIED:
			add(pb.Action_ACTION_OFFERED, key, "denied, because another key has this id")
		case key.GetState() == pb.State_STATE_PENDING:
			add(pb.Action_ACTION_OFFERED, key, "")
		case was.GetState() == pb.State_STATE_ACCEPTED:
			add(pb.Action_ACTION_REVOKED, key, "")
		default:
			add(pb.Action_ACTION_REJECTED, key, "")
		}
	}
	return events
}

func keyEvent(action pb.Action, id string, key *pb.SaltKey, detail string) *pb.Event {
	return &pb.Event{Action: action, Kind: pb.Kind_KIND_SALT, Name: id, Fingerprint: keystore.Fingerprint(key.GetText()), Detail: detail}
}
