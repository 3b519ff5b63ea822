// Package metrics serves Prometheus metrics, liveness and readiness, for the authority and
// for a frontend alike. It is the only package that knows Prometheus.
//
// [Start] opens the port and returns a [Monitor], which is nil if monitoring is off; its methods
// then do nothing. Requests are counted by wrappers, [Monitor.HTTP] and [Monitor.GRPC].
// Gauges hold no state: each scrape reads the same status that `fleetpki status` prints.
//
// No label holds text that a client chose, so nobody can make the number of series grow.
package metrics
