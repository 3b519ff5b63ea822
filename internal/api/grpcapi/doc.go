// Package grpcapi serves the authority over gRPC, under mutual TLS. Frontends and the
// command line are its clients.
//
// A call passes three steps. The limits (limits.go) bound the connections, and the open
// calls of unauthenticated clients, before any message is read. The gate (access.go) finds
// the caller from its certificate and looks the method up in the access table, where an
// unlisted method is refused; it also ends a stream whose certificate is revoked, and turns
// errors into gRPC statuses. The method (admin.go, frontend.go, server.go) then unpacks the
// request and calls the authority. Nothing is decided here.
//
// A new method needs its line in the access table, or nobody can call it.
package grpcapi
