// Package cluster is how the authorities of one PostgreSQL database know of each other.
//
// They never talk directly. Every two seconds each posts a note in the database: which
// keys it can sign with, which CA it serves under, its findings, and what frontends have
// reported to it. So any of them can answer for the whole fleet, and a rotation can wait
// until all have the new key.
//
// Notes do not outlast a failover, so the list of authorities comes from elsewhere: they
// are those with a live server certificate, whose record names its holder. One that is
// listed and posts no note is unknown, which is never taken for ready. One that is gone
// drops off the list when its certificates end, or when [Cluster.Forget] revokes them.
package cluster
