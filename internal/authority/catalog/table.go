package catalog

import (
	"maps"
	"slices"
	"sort"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	// maxOrders bounds the orders that are kept, of which there could be one for each fact.
	maxOrders = 12
	// Rows lie in chunks, since one slice would be there twice while it grows.
	chunkRows = 1024
)

// index is the place of a row in a table.
type index = int32

// mark says how a place in a table is used.
type mark uint8

const (
	free mark = iota
	// unconfirmed is a row that the reading under way has not come across.
	unconfirmed
	confirmed
)

// table has the rows in no order, so that a filter reads them as they lie in memory.
type table struct {
	chunks []*[chunkRows]row
	// marks has one for each place.
	marks []mark
	free  []index
	// latestStart is no earlier than that of any row.
	latestStart int64
	// orders have the place of each row. One is sorted when it is first used, and kept so from then on.
	orders   map[ordering][]index
	revision uint64
	readAt   time.Time
}

func (t *table) row(i index) *row { return &t.chunks[i/chunkRows][i%chunkRows] }

// all yields the places that have a row.
func (t *table) all(yield func(index) bool) {
	for i, m := range t.marks {
		if m != free && !yield(index(i)) {
			return
		}
	}
}

// load adds rows to a table that has no order yet.
func (t *table) load(entries []*pb.Entry) {
	for _, r := range newRows(entries) {
		t.put(r)
	}
}

func (t *table) put(r row) (i index) {
	if last := len(t.free) - 1; last >= 0 {
		i, t.free = t.free[last], t.free[:last]
	} else {
		i, t.marks = index(len(t.marks)), append(t.marks, free) //nolint:gosec // So many rows would not fit in memory.
		if i%chunkRows == 0 {
			t.chunks = append(t.chunks, new([chunkRows]row))
		}
	}
	*t.row(i), t.marks[i], t.latestStart = r, confirmed, max(t.latestStart, r.start)
	return i
}

var byEnd = ordering{by: pb.Order_ORDER_END}

// ending returns the rows whose certificates end from one time on, and before another.
func (t *table) ending(from, before int64) []index {
	order := t.order(byEnd)
	first := func(at int64) int {
		return sort.Search(len(order), func(i int) bool { return t.row(order[i]).end >= at })
	}
	return order[first(from):first(before)]
}

func (t *table) sort(places []index, by ordering) {
	slices.SortFunc(places, func(i, j index) int { return by.compare(t.row(i), t.row(j)) })
}

func (t *table) order(by ordering) []index {
	if order, ok := t.orders[by]; ok {
		return order
	}
	order := slices.AppendSeq(make([]index, 0, len(t.marks)), t.all)
	t.sort(order, by)
	if t.orders == nil {
		t.orders = map[ordering][]index{}
	} else if len(t.orders) >= maxOrders {
		maps.DeleteFunc(t.orders, func(kept ordering, _ []index) bool { return kept.fact != "" })
	}
	t.orders[by] = order
	return order
}

// search returns where a row stands, or would stand, among some that are in an order.
func (t *table) search(order []index, by ordering, r *row) (place int, found bool) {
	return slices.BinarySearchFunc(order, r, func(i index, r *row) int { return by.compare(t.row(i), r) })
}

// find returns the row that has the name and kind of another.
func (t *table) find(like *row) (index, bool) {
	byName := t.order(ordering{})
	if place, found := t.search(byName, ordering{}, like); found {
		return byName[place], true
	}
	return 0, false
}

// replace gives each name the row of its entries, or none.
func (t *table) replace(changed map[state.HostName][]*pb.Entry) {
	var gone []index
	var rows []row
	for host, entries := range changed {
		if len(entries) > 0 {
			rows = append(rows, newRow(entries))
		} else if i, found := t.find(new(newRow([]*pb.Entry{{Name: host.Name, Kind: host.Kind}}))); found {
			gone = append(gone, i)
		}
	}
	t.update(rows, gone)
}

// update confirms the rows that the table has already, puts the others in place of their names' rows,
// and frees those that are gone. It goes through each order once, however many there are.
func (t *table) update(rows []row, gone []index) {
	rows = slices.DeleteFunc(rows, func(r row) bool {
		i, found := t.find(&r)
		same := found && *t.row(i) == r
		if same {
			t.marks[i] = confirmed
		} else if found {
			gone = append(gone, i)
		}
		return same
	})
	for _, i := range gone {
		*t.row(i), t.marks[i] = row{}, free
	}
	if t.free = append(t.free, gone...); len(gone) > 0 {
		for by, order := range t.orders {
			t.orders[by] = slices.DeleteFunc(order, func(i index) bool { return t.marks[i] == free })
		}
	}
	added := make([]index, len(rows))
	for n, r := range rows {
		added[n] = t.put(r)
	}
	for by, order := range t.orders {
		t.sort(added, by)
		// From the back, so that each row moves once.
		end, merged := len(order), append(order, added...) //nolint:gocritic // It takes the place of order.
		for n, i := range slices.Backward(added) {
			place, _ := t.search(merged[:end], by, t.row(i))
			copy(merged[place+n+1:], merged[place:end])
			merged[place+n], end = i, place
		}
		t.orders[by] = merged
	}
}

// doubt begins a reading, which is to confirm each row.
func (t *table) doubt() {
	for i := range t.all {
		t.marks[i] = unconfirmed
	}
}

// dropUnconfirmed ends a reading.
func (t *table) dropUnconfirmed() {
	var gone []index
	for i := range t.all {
		if t.marks[i] == unconfirmed {
			gone = append(gone, i)
		}
	}
	t.update(nil, gone)
}
