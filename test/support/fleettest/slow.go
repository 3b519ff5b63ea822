package fleettest

import "testing"

// Slow marks a test that takes many seconds, which a plain `make test` leaves out.
func Slow(t testing.TB) {
	t.Helper()
	if testing.Short() {
		t.Skip("slow; `make test ALL=1` runs it")
	}
}
