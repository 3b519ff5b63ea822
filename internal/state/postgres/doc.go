// Package postgres is the store that several authorities share. It holds the
// same keys and values as the embedded one, in one table. Writers go one at a
// time, by locking the single row of another table, which counts the commits.
//
// It promises that nobody acts on what a failover could take back:
//
//   - All connections go to one primary, as a session that ends when that server
//     is fenced, replaced or silent (session.go).
//   - No transaction, not even one that only reads, returns before the synchronous
//     standby has all that it saw (confirm.go).
//
// Authorities hear of each other's commits by LISTEN and NOTIFY, and tell each other
// how they are in notes, which are not durable (peers.go).
//
// A [URL] is read as libpq would read it, except that a server on another machine is
// verified by default. Errors name no host or user, since clients may see them.
package postgres
