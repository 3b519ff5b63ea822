package authority

import (
	"fmt"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/salt/idlist"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// saltLists are the autosign and autoreject lists at one moment.
type saltLists struct{ autosign, autoreject idlist.List }

func (a *Authority) loadSaltLists() saltLists {
	r := a.settings()
	return saltLists{r.saltAutosign.Load(), r.saltAutoreject.Load()}
}

// listVerdict is what the lists make of an id. Its decision is nil if they leave it to an admin.
type listVerdict struct {
	decision func(keystore.Claims, string) (keystore.Claims, error)
	reason   string
	rejects  bool
}

func (l saltLists) judge(id string) listVerdict {
	if line, ok := l.autoreject.Match(id); ok {
		return listVerdict{keystore.Claims.Reject, commit.Clip(fmt.Sprintf("autoreject line %d, %s", line.Number, line.Text), 600), true}
	}
	// A list that cannot be read might have barred this id.
	if line, ok := l.autosign.Match(id); ok && l.autoreject.Problem == nil {
		return listVerdict{keystore.Claims.Accept, commit.Clip(fmt.Sprintf("autosign line %d, %s", line.Number, line.Text), 600), false}
	}
	return listVerdict{}
}

// applyLists decides the offered key if it waits alone. Rivals are an admin's to settle.
func (a *Authority) applyLists(tx *state.Tx, o offer) error {
	if o.verdict.decision == nil {
		return nil
	}
	minion := tx.Minion(o.id)
	if len(minion.GetKeys()) != 1 || state.FindKey(minion, o.key.Identity).GetState() != pb.State_STATE_PENDING {
		return nil
	}
	// Strangers must not be able to grow every master's minions_rejected without limit.
	if o.verdict.rejects && a.settings().limiter.checkRoom(tx, pb.State_STATE_REJECTED, isBulky(minion)) != nil {
		return nil //nolint:nilerr // The key is held, and goes on waiting.
	}
	claims, err := o.verdict.decision(state.Claims(minion), o.key.Identity)
	if err != nil {
		return err
	}
	next := tx.WithClaims(o.id, minion, claims)
	tx.PutMinion(next)
	for _, event := range state.KeyEvents(minion, next) {
		event.Detail = o.verdict.reason
		tx.Log(event)
	}
	return nil
}
