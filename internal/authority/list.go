package authority

import (
	"cmp"
	"context"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/errkind"
	"github.com/fleetpki/fleetpki/internal/glob"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	listPage   = 200
	maxHistory = 200
)

var statesOfKind = map[pb.Kind][]pb.State{
	pb.Kind_KIND_PUPPET: {pb.State_STATE_REQUESTED, pb.State_STATE_SIGNED, pb.State_STATE_REVOKED},
	pb.Kind_KIND_SALT:   {pb.State_STATE_PENDING, pb.State_STATE_ACCEPTED, pb.State_STATE_REJECTED, pb.State_STATE_DENIED},
}

// List sends the matching entries a page at a time. No transaction is open during send.
func (a *Authority) List(ctx context.Context, c Caller, r *pb.ListRequest, send func([]*pb.Entry) error) error {
	if err := c.require(pb.Role_ROLE_ADMIN); err != nil {
		return err
	}
	wanted := func(name string) bool {
		return c.covers(name) && (r.GetPattern() == "" || name == r.GetPattern() || glob.Match(r.GetPattern(), name))
	}
	emit := func(entries []*pb.Entry) error {
		if entries = filterEntries(r, entries); len(entries) == 0 {
			return nil
		}
		return send(entries)
	}
	for _, kind := range hostKinds(r.GetKind()) {
		span, possible := rangeOf(kind, r)
		var err error
		switch {
		case !possible:
		case kind == pb.Kind_KIND_PUPPET:
			err = eachPage(ctx, a.db, span, (*state.View).Hosts, (*pb.Host).GetName, wanted, func(hosts []*pb.Host) error {
				return emit(flatMap(hosts, func(host *pb.Host) []*pb.Entry { return []*pb.Entry{a.hostEntry(host)} }))
			})
		case kind == pb.Kind_KIND_SALT:
			err = eachPage(ctx, a.db, span, (*state.View).Minions, (*pb.Minion).GetId, wanted, func(minions []*pb.Minion) error {
				return emit(flatMap(minions, minionEntries))
			})
		default:
			err = a.listMembers(ctx, c, kind, wanted, emit)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// rangeOf narrows a listing to what the indexes can find, and reports whether a kind can match at all.
func rangeOf(kind pb.Kind, r *pb.ListRequest) (state.Range, bool) {
	span := state.Range{Prefix: glob.Prefix(r.GetPattern()), Limit: listPage}
	for _, s := range statesOfKind[kind] {
		if slices.Contains(r.GetStates(), s) {
			span.States = append(span.States, s)
		}
	}
	if kind == pb.Kind_KIND_SALT && r.GetExpiresBefore() != nil {
		return span, false
	}
	return span, len(r.GetStates()) == 0 || len(span.States) > 0 || statesOfKind[kind] == nil
}

func filterEntries(r *pb.ListRequest, entries []*pb.Entry) []*pb.Entry {
	entries = slices.DeleteFunc(entries, func(e *pb.Entry) bool {
		if limit := r.GetExpiresBefore(); limit != nil && (e.GetState() != pb.State_STATE_SIGNED || !e.GetNotAfter().AsTime().Before(limit.AsTime())) {
			return true
		}
		return len(r.GetStates()) > 0 && !slices.Contains(r.GetStates(), e.GetState())
	})
	if !r.GetWithPem() {
		for _, e := range entries {
			e.Pem = ""
		}
	}
	return entries
}

// eachPage reads a range one short transaction at a time, and hands on the wanted records.
func eachPage[T any](ctx context.Context, db *state.DB, span state.Range,
	read func(*state.View, state.Range) []T, name func(T) string, wanted func(string) bool, fn func([]T) error,
) error {
	for {
		page, err := state.Read(ctx, db, func(v *state.View) []T { return read(v, span) })
		if err != nil || len(page) == 0 {
			return err
		}
		span.After = name(page[len(page)-1])
		if err := fn(slices.DeleteFunc(page, func(record T) bool { return !wanted(name(record)) })); err != nil {
			return err
		}
	}
}

func flatMap[T any](records []T, entries func(T) []*pb.Entry) []*pb.Entry {
	var all []*pb.Entry
	for _, record := range records {
		all = append(all, entries(record)...)
	}
	return all
}

func (a *Authority) listMembers(ctx context.Context, c Caller, kind pb.Kind, wanted func(string) bool, emit func([]*pb.Entry) error) error {
	if err := c.requireFullAdmin(); err != nil {
		return err
	}
	entries, err := state.Read(ctx, a.db, func(v *state.View) []*pb.Entry {
		names := slices.DeleteFunc(v.Holders(memberRoles[kind]), func(name string) bool { return !wanted(name) })
		return flatMap(names, func(name string) []*pb.Entry { return a.memberEntries(v, kind, name) })
	})
	if err != nil {
		return err
	}
	return emit(entries)
}

// Show returns what is held under a name, and what has happened to it.
func (a *Authority) Show(ctx context.Context, c Caller, r *pb.ShowRequest) (*pb.ShowResponse, error) {
	name, kinds := r.GetName(), hostKinds(r.GetKind())
	if err := cmp.Or(c.require(pb.Role_ROLE_ADMIN), c.mayReach(r.GetKind(), name)); err != nil {
		return nil, err
	}
	reply := &pb.ShowResponse{}
	err := a.db.View(ctx, func(v *state.View) error {
		reply.Entries = flatMap(kinds, func(kind pb.Kind) []*pb.Entry { return a.entriesOf(v, kind, name) })
		history := slices.DeleteFunc(append(v.History(name, maxHistory), v.Refusals(name)...), func(item *pb.HistoryItem) bool {
			return !slices.Contains(kinds, item.GetEvent().GetKind())
		})
		slices.SortStableFunc(history, func(x, y *pb.HistoryItem) int { return x.GetTime().AsTime().Compare(y.GetTime().AsTime()) })
		reply.History = history[max(0, len(history)-maxHistory):]
		if len(reply.GetEntries())+len(history) == 0 {
			return errkind.NotFound.Errorf("%s", unknownName(v, c, kinds, name))
		}
		return nil
	})
	return reply, err
}

func (a *Authority) entriesOf(v *state.View, kind pb.Kind, name string) []*pb.Entry {
	switch kind {
	case pb.Kind_KIND_PUPPET:
		if host := v.Host(name); host != nil {
			return []*pb.Entry{a.hostEntry(host)}
		}
		return nil
	case pb.Kind_KIND_SALT:
		return minionEntries(v.Minion(name))
	default:
		return a.memberEntries(v, kind, name)
	}
}
