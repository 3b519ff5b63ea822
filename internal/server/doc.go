// Package server runs an authority behind its listeners.
//
// [Run] opens the authority, and takes every port before it serves on any, so that a
// port in use fails the start. It then runs the Puppet CA API, gRPC, the authority's
// maintenance and, if asked for, OCSP, salt-api and reloads. The first of them to fail
// stops the others. Metrics start before the authority, so that the process shows as
// alive while its store opens.
//
// Nothing is decided here. The Puppet CA API is also served by frontends, so it knows
// only a Backend interface, to which puppet.go fits the authority.
package server
