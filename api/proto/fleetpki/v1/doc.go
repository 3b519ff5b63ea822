// Package fleetpkiv1 is the gRPC API of a fleetpki authority, and the records
// that it stores and replicates.
package fleetpkiv1
