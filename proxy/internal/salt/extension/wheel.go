package extension

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

const (
	// callTimeout is less than the wheel module waits.
	callTimeout = 100 * time.Second
	// listPatience is how long a listing waits for the authority, which it can do without.
	listPatience = 5 * time.Second
	// maxPatterns bounds the globs with wildcards, each of which is tried on every id.
	maxPatterns = 1000
	pageSize    = 1000
)

type key struct {
	ID     string `json:"id"`
	Folder string `json:"folder"`
	Text   string `json:"text,omitempty"`
}

type request struct {
	Action    string `json:"action"`
	ID        string `json:"id"`
	PublicKey string `json:"public_key"`
}

// matcher looks plain ids up, since a call may name thousands.
type matcher struct {
	ids      map[string]bool
	patterns []string
}

func newMatcher(globs []string) (matcher, error) {
	m := matcher{ids: map[string]bool{}}
	for _, pattern := range globs {
		if id, plain := glob.Unescape(pattern); plain {
			m.ids[id] = true
		} else if m.patterns = append(m.patterns, pattern); len(m.patterns) > maxPatterns {
			return m, fmt.Errorf("a call takes %d globs at most; write fewer and wider ones", maxPatterns)
		}
	}
	return m, nil
}

func (m matcher) matches(id string) bool { return m.ids[id] || glob.MatchAny(m.patterns, id) }

// keys lists what the master's folders would hold if no frontend emptied those of the waiting keys.
func (e *Extension) keys(ctx context.Context, asked call) (found []key, err error) {
	wanted, err := newMatcher(asked.Globs)
	if err != nil {
		return nil, err
	}
	add := func(id string, claim keystore.Claim) {
		if !asked.Texts {
			claim.Text = ""
		}
		if e.opts.Scope.Has(id) {
			found = append(found, key{id, claim.State.Folder(), claim.Text})
		}
	}
	// A reactor can call before the key that it was told of has reached the authority.
	if asked.Changing {
		if err := e.opts.Mirror.Settle(ctx); err != nil {
			return nil, fmt.Errorf("nothing was changed: %w", err)
		}
	} else {
		settling, cancel := context.WithTimeout(ctx, listPatience)
		defer cancel()
		if e.opts.Mirror.Settle(settling) != nil {
			if err := e.eachUnoffered(wanted, add); err != nil {
				return nil, err
			}
		}
	}
	err = e.eachMinion(ctx, wanted, func(minion *pb.Minion) {
		claims := state.Claims(minion)
		if mirrored, ok := claims.Mirror(); ok {
			add(minion.GetId(), mirrored)
		}
		for _, claim := range claims {
			if claim.State == keystore.Pending || claim.State == keystore.Denied {
				add(minion.GetId(), claim)
			}
		}
	})
	return found, err
}

func (e *Extension) eachMinion(ctx context.Context, wanted matcher, visit func(*pb.Minion)) error {
	if len(wanted.patterns) == 0 {
		return e.opts.Replica.View(ctx, func(v *state.View) error {
			for id := range wanted.ids {
				if minion := v.Minion(id); minion != nil {
					visit(minion)
				}
			}
			return nil
		})
	}
	return state.EachPage(ctx, e.opts.Replica, state.Range{Limit: pageSize}, (*state.View).Minions, (*pb.Minion).GetId, func(minions []*pb.Minion) error {
		for _, minion := range minions {
			if wanted.matches(minion.GetId()) {
				visit(minion)
			}
		}
		return nil
	})
}

// eachUnoffered visits the keys that still wait on the master's disk.
func (e *Extension) eachUnoffered(wanted matcher, visit func(id string, claim keystore.Claim)) error {
	dir, err := keystore.OpenPKIDir(e.opts.Settings.PKIDir)
	if err != nil {
		return err
	}
	for _, waiting := range []keystore.State{keystore.Pending, keystore.Denied} {
		for id, err := range dir.IDs(waiting) {
			if err != nil {
				return err
			}
			if !wanted.matches(id) {
				continue
			}
			if text, err := dir.Read(waiting, id); err == nil {
				visit(id, keystore.Claim{State: waiting, Text: string(text)})
			}
		}
	}
	return nil
}

// decide returns a refusal for each request, which is empty if that was carried out.
func (e *Extension) decide(ctx context.Context, asked []request) ([]string, error) {
	requests := make([]*pb.KeyRequest, len(asked))
	for i, r := range asked {
		if !slices.Contains(acts, r.Action) {
			return nil, fmt.Errorf("this frontend does not know the action %.100q; %s", r.Action, e.fixSetup())
		}
		requests[i] = &pb.KeyRequest{Action: pb.KeyAction(pb.KeyAction_value["KEY_ACTION_"+strings.ToUpper(r.Action)]), Id: r.ID, PublicKey: r.PublicKey}
	}
	results, err := e.opts.Mirror.Request(ctx, requests)
	if err != nil {
		return nil, fmt.Errorf("the outcome is unknown, and it is safe to call again: %w", err)
	}
	refusals := make([]string, len(results))
	for i, result := range results {
		refusals[i] = result.GetRefusal()
	}
	return refusals, nil
}
