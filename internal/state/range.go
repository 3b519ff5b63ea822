package state

import (
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

// Range selects names in order, for reading a page at a time.
type Range struct {
	// Prefix is what the names start with.
	Prefix string
	// After is the last name of the page before.
	After string
	// States, unless empty, keeps the names that have something in one of them.
	States []pb.State
	Limit  int
}

// names returns the names of a range among the records under a prefix.
func (v *View) names(records string, r Range) []string {
	if len(r.States) == 0 {
		return v.page(records, r)
	}
	var names []string
	for _, s := range r.States {
		names = append(names, v.page(stateKey(s, ""), r)...)
	}
	slices.Sort(names)
	names = slices.Compact(names)
	return names[:min(len(names), r.Limit)]
}

func (v *View) page(table string, r Range) []string {
	var names []string
	v.expect(r.Limit)
	for name := range v.suffixes(table, r.Prefix, r.After) {
		if names = append(names, name); len(names) == r.Limit {
			break
		}
	}
	return names
}

// readRange returns a page of the records in a table, without a query for each.
func readRange[T any, M message[T]](v *View, table string, r Range) []M {
	var records []M
	if len(r.States) > 0 {
		keys := v.names(table, r)
		for i, name := range keys {
			keys[i] = table + name
		}
		v.prefetch(keys)
		for _, key := range keys {
			records = append(records, get[T, M](v, key))
		}
		return records
	}
	v.expect(r.Limit)
	for key, value := range v.r.Scan(table+r.Prefix, table+r.After) {
		if records = append(records, decode[T, M](v, key, value)); len(records) == r.Limit {
			break
		}
	}
	return records
}

func (v *View) prefetch(keys []string) {
	if remote, ok := v.r.(store.Prefetcher); ok {
		remote.Prefetch(keys)
	}
}

func (v *View) expect(keys int) {
	if remote, ok := v.r.(store.Prefetcher); ok {
		remote.Expect(keys)
	}
}
