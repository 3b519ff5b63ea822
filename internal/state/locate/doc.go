// Package locate finds an authority's store, and opens it.
//
// A store is either embedded, as the file store.db in the data directory, or in
// a PostgreSQL database. A directory remembers its database in store.url, so
// that --store need be given only once. [Store] weighs that file against the
// flag, and the [Location] that it returns hides the difference from then on.
//
// This is a package of its own because frontends import state, and have no use
// for a PostgreSQL driver.
package locate
