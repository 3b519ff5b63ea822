package authority_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestListGoesOnFromANameAndStopsAtALimit(t *testing.T) {
	a := fleettest.StartAuthority(t)
	via := frontend(a, "fe1")
	frontend(a, "fe2")
	for _, name := range []string{"db1", "web1", "web2"} {
		a.Enrol(name)
		offer(t, via, name, fleettest.SaltKey(t, 1))
	}
	offer(t, via, "web1", fleettest.SaltKey(t, 2))
	puppet, salt := pb.Kind_KIND_PUPPET, pb.Kind_KIND_SALT
	tests := []struct {
		name    string
		request *pb.ListRequest
		want    []string
	}{
		{"first page", &pb.ListRequest{Kind: puppet, Limit: 2}, []string{"db1 SIGNED", "web1 SIGNED"}},
		{"next page", &pb.ListRequest{Kind: puppet, Limit: 2, After: "web1"}, []string{"web2 SIGNED"}},
		{"past the end", &pb.ListRequest{Kind: puppet, After: "web2"}, nil},
		{"after a name that is gone", &pb.ListRequest{Kind: puppet, Limit: 1, After: "mail1"}, []string{"web1 SIGNED"}},
		{"after a name before the pattern", &pb.ListRequest{Kind: puppet, Pattern: "web*", After: "a"}, []string{"web1 SIGNED", "web2 SIGNED"}},
		{"only matches count", &pb.ListRequest{Kind: puppet, Pattern: "*2", Limit: 1}, []string{"web2 SIGNED"}},
		{"rivals stay together", &pb.ListRequest{Kind: salt, Limit: 1, After: "db1"}, []string{"web1 PENDING", "web1 DENIED"}},
		{"each kind has the limit", &pb.ListRequest{Limit: 1}, []string{"db1 SIGNED", "db1 PENDING"}},
		{"frontends", &pb.ListRequest{Kind: pb.Kind_KIND_FRONTEND, After: "fe1"}, []string{"fe2 SIGNED"}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) { assert.Equal(t, tt.want, rows(list(t, a.Admin, tt.request))) })
	}

	stream, err := a.Admin.List(t.Context(), &pb.ListRequest{After: "db1"})
	require.NoError(t, err)
	_, err = stream.Recv()
	require.ErrorContains(t, err, "give the kind")

	for _, request := range []*pb.ListRequest{{}, {Kind: pb.Kind_KIND_FRONTEND}, {ExpiresBefore: timestamppb.New(time.Now().AddDate(99, 0, 0))}} {
		full := list(t, a.Admin, request)
		request.NamesOnly = true
		assert.NotEmpty(t, full)
		assert.True(t, slices.EqualFunc(full, list(t, a.Admin, request), func(e, bare *pb.Entry) bool {
			return proto.Equal(&pb.Entry{Name: e.GetName(), Kind: e.GetKind(), State: e.GetState()}, bare)
		}), "names and states only of %v", request)
	}
}

func TestLimitSpansTheStoresPages(t *testing.T) {
	a := fleettest.StartAuthority(t)
	request := &pb.OfferRequest{}
	for i := range 250 {
		request.Keys = append(request.Keys, &pb.OfferedKey{Id: fmt.Appendf(nil, "web%03d", i), Text: []byte(fleettest.SaltKey(t, 1))})
	}
	_, err := frontend(a, "fe1").Offer(t.Context(), request)
	require.NoError(t, err)
	for limit, want := range map[uint32]int{0: 250, 200: 200, 201: 201, 300: 250} {
		assert.Len(t, list(t, a.Admin, &pb.ListRequest{Limit: limit}), want)
	}
}
