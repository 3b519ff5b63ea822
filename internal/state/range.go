package state

// readRange returns a page of the records in a table. Unless an index picks them,
// they come from one scan, which spares PostgreSQL a query for each.
func readRange[T any, M message[T]](v *View, table string, r Range) []M {
	var records []M
	if len(r.States) > 0 {
		for _, name := range v.names(table, r) {
			records = append(records, get[T, M](v, table+name))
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
