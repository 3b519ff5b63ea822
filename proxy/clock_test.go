package proxy_test

import (
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/fleettest"
)

const day = 24 * time.Hour

func TestAFrontendIsUnreadyOnlyIfItsOwnClockCutsItOff(t *testing.T) {
	t.Parallel()
	var off atomic.Int64
	a := fleettest.StartAuthority(t)
	f := newFrontend(t, a, "fe1")
	f.config = f.config.WithClock(func() time.Time { return time.Now().Add(time.Duration(off.Load())) }, time.Hour)
	f.start()
	status := func(clock time.Duration) int {
		off.Store(int64(clock))
		defer off.Store(0)
		return f.Get("/status/v1/simple").Status
	}

	a.Stop()
	f.awaitLog("the authority is unreachable")
	require.Equal(t, http.StatusOK, status(100*day), "the authority may well have been away for so long")
	require.Equal(t, http.StatusServiceUnavailable, status(-100*day))

	// Handshakes go by the true time, so it takes the authority's clock to spoil one.
	then := time.Now().Add(100 * day)
	a.Options = authority.Options{Dir: a.Dir, Now: func() time.Time { return then }, TrustClock: then.Format(time.DateOnly)}
	a.Start()
	f.awaitLog("leave its --dir as it is")
	require.Equal(t, http.StatusOK, status(0), "its own clock fits its CRL")
	require.Equal(t, http.StatusServiceUnavailable, status(300*day))
}
