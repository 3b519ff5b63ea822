package grpcapi

import (
	"context"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/peer"
)

func TestUnauthenticatedCallsAreBoundedAndExpire(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s unauthenticatedCalls
		call := func(ip net.IP) error {
			_, err := s.count(peer.NewContext(context.Background(), &peer.Peer{Addr: &net.TCPAddr{IP: ip}}), nil)
			return err
		}
		for range maxUnauthenticatedCallsPerSource {
			require.NoError(t, call(net.ParseIP("2001:db8::1")))
		}
		require.ErrorContains(t, call(net.ParseIP("2001:db8::2")), "too many calls")
		for i := range byte(maxUnauthenticatedCalls - maxUnauthenticatedCallsPerSource) {
			require.NoError(t, call(net.IPv4(192, 0, 2, i)))
		}
		require.ErrorContains(t, call(net.IPv4(198, 51, 100, 1)), "too many calls")
		time.Sleep(unauthenticatedTimeout + time.Second)
		require.NoError(t, call(net.ParseIP("2001:db8::2")))
		time.Sleep(unauthenticatedTimeout + time.Second)
	})
}

func TestAPanicBecomesAnError(t *testing.T) {
	require.ErrorContains(t, recovering(func() error { panic("a bug") }), "a bug")
}
