//go:build faults && linux

package faults

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

// The database crashes, and by default commits asynchronously, so it loses
// whatever the authority did not have it sync.
func TestAPostgreSQLRestart(t *testing.T) {
	t.Parallel()
	database := pgtest.Start(t)
	f := startFleet(t, t.TempDir(), "--store", database.NewDatabase())
	front := f.addFrontend(f.authority.grpc)
	known := f.host()
	stopLoad := f.startLoad()
	rounds := times(1, 10)
	for range rounds {
		f.awaitMore(3, everyChange...)
		database.Stop()
		f.awaitFailures(20)
		_, err := f.newWorker(t.Context()).enrol(f.authority.server)
		require.Error(t, err, "nothing is acknowledged without the database")
		_, err = f.get(front.server, crlPath)
		require.NoError(t, err, "a frontend still serves the CRL")
		_, err = f.servedSerial(front.server, known)
		require.NoError(t, err, "a frontend still serves certificates")
		database.Restart()
	}
	f.awaitMore(3, everyChange...)
	stopLoad()
	f.verify()
	t.Logf("PostgreSQL crashed %d times", rounds)
}

func TestOneOfTwoAuthoritiesIsKilled(t *testing.T) {
	t.Parallel()
	store := []string{"--store", pgtest.Start(t).NewDatabase()}
	f := startFleet(t, t.TempDir(), store...)
	first, second := f.authority, f.addSecondAuthority(t.TempDir(), store...)
	f.addFrontend(first.grpc, second.grpc)
	f.addFrontend(second.grpc, first.grpc)

	stopLoad := f.startLoad()
	var slowest time.Duration
	rounds := times(2, 20)
	for round := range rounds {
		victim := []*authority{first, second}[round%2]
		f.awaitMore(3, everyChange...)
		time.Sleep(rand.N(200 * time.Millisecond))
		victim.kill()
		killed := time.Now()
		var host string
		for _, front := range f.frontends {
			eventually(t, func() (err error) {
				host, err = f.newWorker(t.Context()).enrol(front.server)
				return err
			})
		}
		slowest = max(slowest, time.Since(killed))
		// The CLI gets one try, and must find the survivor by itself.
		require.NoError(t, f.ledger.attempt(revocation, host, revoked, func() error {
			_, err := f.tryCLI("revoke", host, "--no-wait")
			return err
		}))
		f.awaitMore(3, frontendEnrolment, saltAccept)
		victim.start()
	}
	stopLoad()
	f.verify()
	t.Logf("%d kills; both frontends had enrolled a host again after %v at most", rounds, slowest.Round(time.Millisecond))
}
