package presence

import (
	"context"
	"fmt"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/policy"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/sighting"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	// searchPage is how many names one transaction reads or retires.
	searchPage = 500
	// A search comes after a tenth of the shortest retire_after, within longestPause. It also
	// rests for restFactor times as long as the last one read, which matters in a large fleet.
	longestPause = time.Hour
	restFactor   = 20
)

var admittedState = map[pb.Kind]pb.State{pb.Kind_KIND_PUPPET: pb.State_STATE_SIGNED, pb.Kind_KIND_SALT: pb.State_STATE_ACCEPTED}

func (p *Presence) keepRetiring(ctx context.Context) {
	var searched time.Time
	var reading time.Duration
	for failing := false; flow.Sleep(ctx, sighting.Interval); {
		shortest, err := state.Read(ctx, p.db, p.shortestRetirement)
		if err != nil || shortest == 0 || time.Since(searched) < max(min(shortest/10, longestPause), restFactor*reading) {
			continue
		}
		reading, err = p.retire(ctx, shortest)
		if err != nil && !failing && ctx.Err() == nil {
			p.commit.Log.Error("cannot retire hosts, and will keep trying", "error", err)
		}
		searched, failing = time.Now(), err != nil
	}
}

// shortestRetirement is zero if no host can have a retire_after.
func (p *Presence) shortestRetirement(v *state.View) time.Duration {
	rules, err := p.gate.Policy(v)
	if err != nil {
		return 0
	}
	shortest := v.ShortestTokenRetirement()
	for _, rule := range rules.Rules {
		if rule.RetireAfter > 0 && (shortest == 0 || rule.RetireAfter < shortest) {
			shortest = rule.RetireAfter
		}
	}
	return shortest
}

// retire cleans every host that is due, and returns how long it spent on reading.
func (p *Presence) retire(ctx context.Context, shortest time.Duration) (reading time.Duration, err error) {
	w, err := p.watch(ctx)
	if err != nil {
		return 0, err
	}
	for _, kind := range kinds {
		page := state.Range{States: []pb.State{admittedState[kind]}, Limit: searchPage}
		for more := w.kinds[kind].doubt(time.Time{}, shortest) == ""; more; {
			began := time.Now()
			due, err := state.Read(ctx, p.db, func(v *state.View) []string {
				names := v.NamesInRange(page)
				if more = len(names) == searchPage; more {
					page.After = names[searchPage-1]
				}
				v.PrefetchSeen(kind, names)
				return slices.DeleteFunc(names, func(name string) bool { return p.overdue(v, w, admitted(v, kind, name), shortest) == 0 })
			})
			if reading += time.Since(began); err == nil && len(due) > 0 {
				err = p.retireNames(ctx, kind, due, shortest)
			}
			if err != nil {
				return reading, err
			}
		}
	}
	return reading, nil
}

// retireNames judges again inside the write lock, so that each host is retired once, by whichever authority comes first.
func (p *Presence) retireNames(ctx context.Context, kind pb.Kind, names []string, shortest time.Duration) error {
	return p.signer.ChangeAndRefresh(ctx, commit.Itself, func(tx *state.Tx) error {
		w := p.watchIn(&tx.View)
		for _, name := range names {
			part := admitted(&tx.View, kind, name)
			if after := p.overdue(&tx.View, w, part, shortest); after > 0 {
				if err := part.clean(tx, fmt.Sprintf("retired, as it was not seen for %s, since %s", after, part.last().UTC().Format(time.RFC3339))); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// overdue returns the retire_after that a part has run out of, or zero if it stays.
func (p *Presence) overdue(v *state.View, w *Watch, part *part, shortest time.Duration) time.Duration {
	// This spares parsing the certificate of nearly every live host.
	if part == nil || w.now.Sub(part.last()) < shortest {
		return 0
	}
	rules, err := p.gate.Policy(v)
	if err != nil {
		return 0
	}
	after := retireAfter(rules, part.terms(v))
	if after <= 0 {
		return 0
	}
	if gone, _ := w.Gone(v, part.kind, part.name, after); !gone || p.gate.CheckDeparture(v, part.name) != nil {
		return 0
	}
	return after
}

func retireAfter(rules *policy.Policy, terms *pb.Terms) time.Duration {
	if terms.GetPolicyRule() == "" {
		return terms.GetRetireAfter().AsDuration()
	}
	if rule := rules.Rule(terms.GetPolicyRule()); rule != nil {
		return rule.RetireAfter
	}
	return 0
}
