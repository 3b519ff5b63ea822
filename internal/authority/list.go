package authority

import (
	"cmp"
	"context"
	"errors"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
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

// errPageFull ends the listing of a kind that has reached the request's limit.
var errPageFull = errors.New("page full")

// List sends the matching entries a page at a time. No transaction is open during send.
func (a *Authority) List(ctx context.Context, c Caller, r *pb.ListRequest, send func([]*pb.Entry) error) error {
	if err := c.Require(pb.Role_ROLE_ADMIN); err != nil {
		return err
	}
	if r.GetAfter() != "" && r.GetKind() == pb.Kind_KIND_UNSPECIFIED {
		return errkind.Invalid.Errorf("each kind is listed in an order of its own; give the kind in which to go on after a name")
	}
	for _, kind := range hostKinds(r.GetKind()) {
		l := &listing{caller: c, request: r, send: send}
		err := a.listKind(ctx, kind, l)
		if err == nil && r.GetWithLost() && statesOfKind[kind] != nil {
			err = a.listLost(ctx, kind, l)
		}
		if err != nil && !errors.Is(err, errPageFull) {
			return err
		}
	}
	return nil
}

func (a *Authority) listKind(ctx context.Context, kind pb.Kind, l *listing) error {
	span, possible := rangeOf(kind, l.request)
	describeHost, describeMinion := a.hostEntry, minionEntries
	if l.request.GetNamesOnly() && l.request.GetExpiresBefore() == nil {
		describeHost, describeMinion = bareHostEntry, bareMinionEntries
	}
	switch {
	case !possible:
		return nil
	case kind == pb.Kind_KIND_PUPPET:
		read := func(v *state.View, r state.Range) []state.Certname { return v.Certnames(r, a.now()) }
		return eachPage(ctx, a.db, span, read, func(n state.Certname) string { return n.Name }, l.wants, func(names []state.Certname) error {
			return l.emit(flatMap(slices.DeleteFunc(names, l.endsLater), func(n state.Certname) []*pb.Entry { return certnameEntries(n, describeHost) }))
		})
	case kind == pb.Kind_KIND_SALT:
		return eachPage(ctx, a.db, span, (*state.View).Minions, (*pb.Minion).GetId, l.wants, func(minions []*pb.Minion) error {
			return l.emit(flatMap(minions, describeMinion))
		})
	default:
		return a.listMembers(ctx, kind, l)
	}
}

// rangeOf narrows a listing to what the indexes can find, and reports whether a kind can match at all.
func rangeOf(kind pb.Kind, r *pb.ListRequest) (state.Range, bool) {
	span := state.Range{Prefix: glob.Prefix(r.GetPattern()), After: r.GetAfter(), Limit: listPage}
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

// eachPage reads a range one short transaction at a time, and hands on the wanted records.
func eachPage[T any](ctx context.Context, db *state.DB, span state.Range,
	read func(*state.View, state.Range) []T, name func(T) string, wanted func(string) bool, fn func([]T) error,
) error {
	for {
		page, err := state.Read(ctx, db, func(v *state.View) []T { return read(v, span) })
		if err != nil || len(page) == 0 {
			return err
		}
		last := len(page) < span.Limit
		span.After = name(page[len(page)-1])
		if err := fn(slices.DeleteFunc(page, func(record T) bool { return !wanted(name(record)) })); err != nil || last {
			return err
		}
	}
}

func flatMap[T any](records []T, entries func(T) []*pb.Entry) []*pb.Entry {
	all := make([]*pb.Entry, 0, len(records))
	for _, record := range records {
		all = append(all, entries(record)...)
	}
	return all
}

func (a *Authority) listMembers(ctx context.Context, kind pb.Kind, l *listing) error {
	if err := l.caller.RequireFullAdmin(); err != nil {
		return err
	}
	entries, err := state.Read(ctx, a.db, func(v *state.View) []*pb.Entry {
		names := slices.DeleteFunc(v.Holders(memberRoles[kind]), func(name string) bool { return !l.wants(name) })
		return flatMap(names, func(name string) []*pb.Entry { return a.memberEntries(v, kind, name) })
	})
	if err != nil {
		return err
	}
	return l.emit(entries)
}

// Show returns what is held under a name, and what has happened to it.
func (a *Authority) Show(ctx context.Context, c Caller, r *pb.ShowRequest) (*pb.ShowResponse, error) {
	name, kinds := r.GetName(), hostKinds(r.GetKind())
	if err := cmp.Or(c.Require(pb.Role_ROLE_ADMIN), mayReach(c, r.GetKind(), name)); err != nil {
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
		return certnameEntries(v.Certname(name, a.now()), a.hostEntry)
	case pb.Kind_KIND_SALT:
		return minionEntries(v.Minion(name))
	default:
		return a.memberEntries(v, kind, name)
	}
}
