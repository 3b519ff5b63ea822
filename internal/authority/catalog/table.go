package catalog

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"sort"
	"strings"
	"time"
	"unique"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state"
)

// row is what one name holds of one kind. Most hosts share their texts with many others, so those are kept once.
type row struct {
	// folded is the name in lower case. Both are empty in a row that is free.
	name, folded string
	// These are Unix times.
	start, crlEnd int64
	// Each of these is a set, as join writes it. A fact is NAME=VALUE.
	issuers, masters, facts unique.Handle[string]
	tags
}

// tags are the small part of a row, by which a filter passes over most that it does not want.
type tags struct {
	sketch sketch
	// These are Unix times. end is that of the latest unrevoked certificate, and never if there is none.
	end, seen int64
	// states has a bit for each state of an entry.
	states, waiting uint16
	kind, readiness uint8
	// serialOnly is for a name that is listed only until its certificates end.
	serialOnly bool
	unmoved    bool
}

const never = math.MaxInt64

// waitingStates are those of a request or a key that waits for a decision.
var waitingStates = maskOf(pb.State_STATE_REQUESTED, pb.State_STATE_PENDING, pb.State_STATE_DENIED)

var signed = maskOf(pb.State_STATE_SIGNED)

func maskOf[T ~int32](values ...T) (mask uint16) {
	for _, value := range values {
		mask |= 1 << (value & 15)
	}
	return mask
}

// separator is no part of any text, since texts are UTF-8.
const separator = "\xff"

func join(set []string) unique.Handle[string] {
	set = slices.DeleteFunc(set, func(text string) bool { return text == "" })
	if slices.Sort(set); len(set) == 0 {
		return unique.Make("")
	}
	return unique.Make(separator + strings.Join(slices.Compact(set), separator) + separator)
}

func newRow(entries []*pb.Entry) row {
	first := entries[0]
	r := row{name: first.GetName(), folded: strings.ToLower(first.GetName()), tags: tags{end: never}}
	r.kind, r.serialOnly = uint8(first.GetKind()), first.GetSerialOnly() //nolint:gosec // It is small.
	var issuers, masters, facts []string
	for _, e := range entries {
		if r.states |= maskOf(e.GetState()); maskOf(e.GetState())&waitingStates != 0 {
			r.waiting++
		}
		// A certificate that cannot be read counts as ended.
		if end := e.GetNotAfter().GetSeconds(); e.GetState() == pb.State_STATE_SIGNED && (r.end == never || end > r.end) {
			r.start, r.end = e.GetNotBefore().GetSeconds(), end
		}
		r.unmoved, r.crlEnd = r.unmoved || e.GetUnmoved(), max(r.crlEnd, CRLEnd(e.GetHolding()))
		// Only signed entries have one, and a request or a revoked host may come before them.
		r.readiness = max(r.readiness, uint8(e.GetReadiness())) //nolint:gosec // It is small.
		r.seen = max(r.seen, e.GetLastSeen().GetSeconds())
		issuers = append(issuers, e.GetIssuer())
		masters = append(append(masters, e.GetSeenBy()...), e.GetSeenAt())
		for name, value := range e.GetExtensions() {
			facts = append(facts, name+"="+value)
			r.sketch.add(name)
		}
	}
	r.sketch.addParts(r.folded)
	r.sketch.add(slices.Concat(issuers, masters, facts)...)
	r.issuers, r.masters, r.facts = join(issuers), join(masters), join(facts)
	return r
}

// ordering is what a list of rows is sorted by. The zero one is by name.
type ordering struct {
	by   pb.Order
	fact string
}

// text returns the value that a row is sorted by, where that is no number.
func (o ordering) text(r *row) string {
	switch o.by {
	case pb.Order_ORDER_ISSUER:
		return strings.TrimSuffix(r.issuers.Value(), separator)
	case pb.Order_ORDER_MASTER:
		return strings.TrimSuffix(r.masters.Value(), separator)
	case pb.Order_ORDER_FACT:
		_, rest, _ := strings.Cut(r.facts.Value(), separator+o.fact+"=")
		value, _, _ := strings.Cut(rest, separator)
		return value
	default:
		return ""
	}
}

// stateOrder puts what needs an admin first.
var stateOrder = []uint16{waitingStates, maskOf(pb.State_STATE_SIGNED, pb.State_STATE_ACCEPTED)}

func (o ordering) number(r *row) int64 {
	switch o.by {
	case pb.Order_ORDER_STATE:
		rank := slices.IndexFunc(stateOrder, func(states uint16) bool { return r.states&states != 0 })
		return int64(cmp.Or(rank+1, len(stateOrder)+1))<<16 | int64(r.states)
	case pb.Order_ORDER_END:
		return r.end
	case pb.Order_ORDER_LAST_SEEN:
		return r.seen
	case pb.Order_ORDER_UNSPECIFIED:
		return 0
	default:
		if o.text(r) == "" {
			return never
		}
		return 0
	}
}

func (o ordering) compare(x, y *row) int {
	if order := cmp.Compare(o.number(x), o.number(y)); order != 0 {
		return order
	}
	if order := strings.Compare(o.text(x), o.text(y)); order != 0 {
		return order
	}
	return cmp.Or(strings.Compare(x.folded, y.folded), strings.Compare(x.name, y.name), cmp.Compare(x.kind, y.kind))
}

// maxOrders bounds the orders that are kept, of which there could be one for each fact.
const maxOrders = 12

// table has the rows in no order, so that a filter reads them as they lie in memory.
type table struct {
	rows []row
	// tags has a copy of each row's, which is many times quicker to go through.
	tags []tags
	free []int
	// latestStart is no earlier than that of any row.
	latestStart int64
	// orders have the place of each row. One is sorted when it is first used, and kept so from then on.
	orders   map[ordering][]int
	revision uint64
	readAt   time.Time
}

// load adds rows to a table that has no order yet.
func (t *table) load(entries []*pb.Entry) {
	for len(entries) > 0 {
		n := 1
		for n < len(entries) && entries[n].GetName() == entries[0].GetName() && entries[n].GetKind() == entries[0].GetKind() {
			n++
		}
		t.put(t.freeRow(), newRow(entries[:n]))
		entries = entries[n:]
	}
}

func (t *table) freeRow() (i int) {
	if len(t.free) == 0 {
		t.rows, t.tags = append(t.rows, row{}), append(t.tags, tags{})
		return len(t.rows) - 1
	}
	i, t.free = t.free[len(t.free)-1], t.free[:len(t.free)-1]
	return i
}

func (t *table) put(i int, r row) {
	t.rows[i], t.tags[i], t.latestStart = r, r.tags, max(t.latestStart, r.start)
}

var byEnd = ordering{by: pb.Order_ORDER_END}

// ending returns the rows whose certificates end from one time on, and before another.
func (t *table) ending(from, before int64) []int {
	order := t.order(byEnd)
	first := func(at int64) int {
		return sort.Search(len(order), func(i int) bool { return t.rows[order[i]].end >= at })
	}
	return order[first(from):first(before)]
}

func (t *table) orderings() []ordering {
	if t == nil {
		return nil
	}
	return slices.Collect(maps.Keys(t.orders))
}

func (t *table) order(by ordering) []int {
	if order, ok := t.orders[by]; ok {
		return order
	}
	order := make([]int, 0, len(t.rows))
	for i := range t.rows {
		if t.rows[i].name != "" {
			order = append(order, i)
		}
	}
	slices.SortFunc(order, func(i, j int) int { return by.compare(&t.rows[i], &t.rows[j]) })
	if t.orders == nil {
		t.orders = map[ordering][]int{}
	} else if len(t.orders) >= maxOrders {
		maps.DeleteFunc(t.orders, func(kept ordering, _ []int) bool { return kept.fact != "" })
	}
	t.orders[by] = order
	return order
}

// search returns where a row stands, or would stand, among some that are in an order.
func (t *table) search(order []int, by ordering, r *row) (place int, found bool) {
	return slices.BinarySearchFunc(order, r, func(i int, r *row) int { return by.compare(&t.rows[i], r) })
}

// replace gives each name the row of its entries, or none. It goes through each order once, however many there are.
func (t *table) replace(changed map[state.HostName][]*pb.Entry) {
	var gone, added []int
	for host := range changed {
		byName := t.order(ordering{})
		if place, found := t.search(byName, ordering{}, &row{name: host.Name, folded: strings.ToLower(host.Name), tags: tags{kind: uint8(host.Kind)}}); found { //nolint:gosec // It is small.
			gone = append(gone, byName[place])
		}
	}
	for _, i := range gone {
		t.put(i, row{})
	}
	if t.free = append(t.free, gone...); len(gone) > 0 {
		for by, order := range t.orders {
			t.orders[by] = slices.DeleteFunc(order, func(i int) bool { return t.tags[i].states == 0 })
		}
	}
	for _, entries := range changed {
		if len(entries) > 0 {
			added = append(added, t.freeRow())
			t.put(added[len(added)-1], newRow(entries))
		}
	}
	for by, order := range t.orders {
		slices.SortFunc(added, func(i, j int) int { return by.compare(&t.rows[i], &t.rows[j]) })
		// From the back, so that each row moves once.
		end, merged := len(order), append(order, added...) //nolint:gocritic // It takes the place of order.
		for n, i := range slices.Backward(added) {
			place, _ := t.search(merged[:end], by, &t.rows[i])
			copy(merged[place+n+1:], merged[place:end])
			merged[place+n], end = i, place
		}
		t.orders[by] = merged
	}
}
