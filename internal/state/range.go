package state

import "github.com/fleetpki/fleetpki/internal/store"

// readRange returns a page of the records in a table, without a query for each.
func readRange[T any, M message[T]](v *View, table string, r Range) []M {
	var records []M
	if len(r.States) > 0 {
		keys := v.names(table, r)
		for i, name := range keys {
			keys[i] = table + name
		}
		if remote, ok := v.r.(store.Prefetcher); ok {
			remote.Prefetch(keys)
		}
		for _, key := range keys {
			records = append(records, get[T, M](v, key))
		}
		return records
	}
	for key, value := range v.r.Scan(table+r.Prefix, table+r.After) {
		if records = append(records, decode[T, M](v, key, value)); len(records) == r.Limit {
			break
		}
	}
	return records
}
