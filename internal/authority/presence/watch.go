package presence

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/salt/idlist"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	// stale is the age at which a report says nothing about the present. It allows for the way through another authority's note.
	stale = 6 * time.Second
	// grace is how much of a long silence must lie after the latest break. A host whose
	// visit was lost in that break thus has time to come again.
	grace = 6 * time.Hour
	// maxSpans bounds the history, of which the oldest is forgotten.
	maxSpans = 500
)

// Watch is how well the fleet was watched up to one moment.
type Watch struct {
	now   time.Time
	kinds map[pb.Kind]*watch
	// scopes are those of the Salt masters.
	scopes []idlist.Scope
}

// watch is that for one kind of host.
type watch struct {
	// blind says why hosts can come unseen just now.
	blind string
	// Every place has watched from from to to, and in the spans before.
	from, to time.Time
	before   []*pb.Span
	// heard is the date of the oldest report that this rests on.
	heard time.Time
}

// include narrows the watch to what one more place vouches for. c is nil if it has said nothing.
func (w *watch) include(who string, c *pb.Coverage, now time.Time) {
	switch {
	case c == nil || now.Sub(c.GetReported().AsTime()).Abs() > stale:
		w.blind = cmp.Or(w.blind, who+" reports no sightings; see with `fleetpki status` that it runs, and upgrade it if it is of an earlier release")
	case c.GetBlind() != "":
		w.blind = cmp.Or(w.blind, fmt.Sprintf("at %s, %s", who, c.GetBlind()))
	default:
		w.from, w.to = later(w.from, c.GetSpan().GetFrom().AsTime()), earlier(w.to, c.GetSpan().GetTo().AsTime())
		w.heard = earlier(w.heard, c.GetReported().AsTime())
	}
}

// spans returns all watched time. What was stored is cut off where the present span begins,
// so that no time counts twice after the clock went back.
func (w *watch) spans() (all []*pb.Span) {
	for _, s := range w.before {
		if from, to := s.GetFrom().AsTime(), earlier(s.GetTo().AsTime(), w.from); to.Sub(from) > stale {
			all = append(all, span(from, to))
		}
	}
	return append(all[max(0, len(all)-maxSpans):], span(w.from, w.to))
}

// doubt says why a host that was last heard of at last is not known to have been silent for d, or is empty.
func (w *watch) doubt(last time.Time, d time.Duration) string {
	if w.blind != "" {
		return w.blind
	}
	var silence time.Duration
	for _, s := range w.spans() {
		silence += max(s.GetTo().AsTime().Sub(later(s.GetFrom().AsTime(), last)), 0)
	}
	if silence < d || w.to.Sub(w.from) < min(d, grace) {
		return "the fleet has not been watched for that long; the latest break ended at " + w.from.UTC().Format(time.RFC3339)
	}
	return ""
}

// watchIn puts together what all places have reported. The sightings that those reports
// vouch for are in any snapshot that is opened afterwards, though not always in v.
func (p *Presence) watchIn(v *state.View) *Watch {
	all := &Watch{now: p.now(), kinds: map[pb.Kind]*watch{}}
	notes, frontends, away := p.cluster.Notes(), p.feed.Statuses(v), p.cluster.Unknown(v)
	for _, f := range frontends {
		if master := f.GetReport().GetSaltMaster(); master != nil {
			all.scopes = append(all.scopes, master.GetScope())
		}
	}
	from := later(lastDeparture(v, all.now), v.Epoch().GetBegan().AsTime())
	for _, kind := range kinds {
		w := &watch{from: from, to: all.now, heard: all.now, before: v.Watched(kind)}
		all.kinds[kind] = w
		if len(away) > 0 {
			w.include("the authority "+away[0].GetSubject(), nil, all.now)
		}
		latest := map[string]*pb.Coverage{}
		for _, note := range notes {
			delete(latest, "")
			for _, c := range note.GetCoverage() {
				if c.GetKind() == kind && c.GetReported().AsTime().After(latest[c.GetFrontend()].GetReported().AsTime()) {
					latest[c.GetFrontend()] = c
				}
			}
			w.include(authorityName(note), latest[""], all.now)
		}
		for _, f := range frontends {
			w.include("the frontend "+f.GetName(), latest[f.GetName()], all.now)
		}
		if kind == pb.Kind_KIND_SALT && !slices.ContainsFunc(frontends, func(f *pb.FrontendStatus) bool { return !latest[f.GetName()].GetVacant() }) {
			w.blind = "no frontend reads a Salt master's event bus; run one beside each master"
		}
	}
	return all
}

func authorityName(note *pb.AuthorityNote) string {
	if note.GetName() == commit.OwnSubject {
		return "the authority"
	}
	return "the authority " + note.GetName()
}

// lastDeparture returns when a frontend or an authority last left the fleet. Nobody asks
// it any more what it saw, so nothing is known of the time before.
func lastDeparture(v *state.View, now time.Time) (last time.Time) {
	held := map[string][]*pb.Issuance{}
	for _, name := range v.Holders(pb.Role_ROLE_FRONTEND) {
		held["frontend "+name] = v.IssuedTo(pb.Role_ROLE_FRONTEND, name)
	}
	for _, i := range v.IssuedTo(pb.Role_ROLE_AUTHORITY, "") {
		held[i.GetAuthority()] = append(held[i.GetAuthority()], i)
	}
	for _, issuances := range held {
		if slices.ContainsFunc(issuances, func(i *pb.Issuance) bool { return state.IsLive(i, now) }) {
			continue
		}
		for _, i := range issuances {
			end := cmp.Or(i.GetRevocation().GetTime(), i.GetNotAfter()).AsTime()
			if !end.After(now) {
				last = later(last, end)
			}
		}
	}
	return last
}

func (p *Presence) watch(ctx context.Context) (*Watch, error) {
	return state.Read(ctx, p.db, p.watchIn)
}

// Watch waits a few seconds at most for the reports that cover the time up to the call.
func (p *Presence) Watch(ctx context.Context) (*Watch, error) {
	asked, deadline := p.now(), time.Now().Add(stale)
	for {
		w, err := p.watch(ctx)
		if err != nil || w.covers(asked) || time.Now().After(deadline) {
			if err == nil {
				w.now = asked
			}
			return w, err
		}
		if !flow.Sleep(ctx, 100*time.Millisecond) {
			return nil, ctx.Err()
		}
	}
}

// covers does not wait long for Salt, since a master lists its minions only once a minute.
func (w *Watch) covers(t time.Time) bool {
	puppet, salt := w.kinds[pb.Kind_KIND_PUPPET], w.kinds[pb.Kind_KIND_SALT]
	return (puppet.blind != "" || puppet.to.After(t)) && (salt.blind != "" || salt.to.After(t) || salt.heard.Sub(t) > stale/3)
}

// remember stores the watched time, so that it outlasts the next break.
func (p *Presence) remember(ctx context.Context) error {
	_, err := p.db.Change(ctx, commit.Itself.Actor(), func(tx *state.Tx) error {
		for kind, w := range p.watchIn(&tx.View).kinds {
			if w.blind == "" && w.to.After(w.from) {
				tx.PutWatched(kind, w.spans())
			}
		}
		return nil
	})
	return err
}
