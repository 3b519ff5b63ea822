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
			got, err := cache.encode([]*pb.Host{host}, 0)
			require.NoError(t, err)
			assert.Equal(t, string(want), string(got[0]))
		}
	}
	assert.Equal(t, len(life), cache.objects.Len())
}

func TestStatusCacheIsBoundedAndKeepsTheOrder(t *testing.T) {
	var cache statusCache
	_, err := cache.encode([]*pb.Host{{Name: strings.Repeat("a", maxCachedSize)}}, 0)
	require.NoError(t, err)
	assert.Zero(t, cache.objects.Len())

	hosts := make([]*pb.Host, maxCachedStatuses+100)
	for i := range hosts {
		hosts[i] = &pb.Host{Name: fmt.Sprint("web", i)}
	}
	for range 2 {
		objects, err := cache.encode(hosts, 0)
		require.NoError(t, err)
		for i, host := range hosts {
			require.Contains(t, string(objects[i]), `"`+host.GetName()+`"`)
		}
		assert.Equal(t, maxCachedPerList, cache.objects.Len(), "the end of a long listing must not push out its start")
	}
	_, err = cache.encode(hosts[maxCachedPerList:], 0)
	require.NoError(t, err)
	assert.Equal(t, maxCachedStatuses, cache.objects.Len())
}
