package fleetpkiv1_test

import "github.com/fleetpki/fleetpki/test/support/fleettest"

// startAuthority stands apart so that the example's file imports public packages only.
func startAuthority() (dir, address string, stop func()) {
	sample := fleettest.StartSample()
	return sample.Dir, sample.GRPCAddress, sample.Stop
}
