package puppetapi

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

func TestCachedStatusFollowsEveryChangeOfAHost(t *testing.T) {
	var cache statusCache
	one, other := []byte("one"), []byte("other")
	life := []*pb.Host{
		{Name: "web1", Request: &pb.Request{Der: one}},
		{Name: "web1", Request: &pb.Request{Der: other}},
		{Name: "web1", Request: &pb.Request{Der: other}, RequestDigest: one},
		{Name: "web1", Certificate: one},
		{Name: "web1", Certificate: other},
		{Name: "web1", Certificate: other, Revoked: true},
		{Name: "web2", Certificate: other, Revoked: true},
	}
	for range 2 {
		for _, host := range life {
			want, err := json.Marshal(statusOfHost(host))
			require.NoError(t, err)
			got, err := cache.encode(host)
			require.NoError(t, err)
			assert.Equal(t, string(want), string(got))
		}
	}
	assert.Len(t, cache.objects, len(life))
}

func TestStatusCacheIsBounded(t *testing.T) {
	var cache statusCache
	_, err := cache.encode(&pb.Host{Name: strings.Repeat("a", maxCachedSize)})
	require.NoError(t, err)
	assert.Empty(t, cache.objects)
	for i := range maxCachedStatuses + 10 {
		_, err := cache.encode(&pb.Host{Name: fmt.Sprint("web", i)})
		require.NoError(t, err)
	}
	assert.Len(t, cache.objects, maxCachedStatuses)
}
