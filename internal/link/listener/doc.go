// Package listener opens the ports of authorities and frontends, and serves HTTP on them.
//
// Anyone can reach these ports, so what a client may hold before it has authenticated is
// bounded (limits.go): the number of connections, in all and from one source, and the
// memory of unfinished handshakes and headers. When a bound is reached the oldest
// unauthenticated connection is closed, so that a flood cannot lock out hosts that have a
// certificate.
//
// Behind [Balancers] a connection's source is the one in its PROXY header, which is read
// before the limits or any server see the connection (balancers.go).
//
// [DelayStop] lets a server fail its health check for a while before it stops, so that a
// balancer has time to send clients elsewhere.
package listener
