package authority

import (
	"cmp"
	"errors"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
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
		next := tx.WithClaims(minion.GetId(), minion, claims)
		events := state.KeyEvents(minion, next)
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
