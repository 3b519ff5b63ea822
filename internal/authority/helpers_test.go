package authority_test

import (
	"errors"
	"io"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const (
	changed   = pb.Result_RESULT_CHANGED
	unchanged = pb.Result_RESULT_UNCHANGED
	missing   = pb.Result_RESULT_NOT_FOUND
	refused   = pb.Result_RESULT_REFUSED
	forbidden = pb.Result_RESULT_FORBIDDEN
	day       = 24 * time.Hour
)

// clock runs with the system's, some way ahead.
type clock struct{ ahead atomic.Int64 }

func (c *clock) install(o *authority.Options) {
	o.Now = func() time.Time { return time.Now().Add(time.Duration(c.ahead.Load())) }
}

func (c *clock) advance(d time.Duration) { c.ahead.Add(int64(d)) }

func dateOf(t time.Time) string { return t.UTC().Format(time.DateOnly) }

// confirmed returns o with its clock stopped at a time that --trust-clock confirms.
func confirmed(o authority.Options) authority.Options {
	now := o.Now()
	o.Now, o.TrustClock = func() time.Time { return now }, dateOf(now)
	return o
}

type decided interface{ GetDecision() *pb.Decision }

// outcomes returns a function that unwraps a decision's reply.
func outcomes(t *testing.T) func(decided, error) []*pb.Outcome {
	return func(reply decided, err error) []*pb.Outcome {
		t.Helper()
		require.NoError(t, err)
		return reply.GetDecision().GetOutcomes()
	}
}

func results(outcomes []*pb.Outcome) []pb.Result {
	var all []pb.Result
	for _, outcome := range outcomes {
		all = append(all, outcome.GetResult())
	}
	return all
}

// pinned selects web1, if it has this fingerprint.
func pinned(fingerprint string) *pb.Selection {
	return &pb.Selection{Targets: []*pb.Target{{Name: "web1", Fingerprint: fingerprint}}}
}

func list(t *testing.T, admin pb.AdminServiceClient, request *pb.ListRequest) []*pb.Entry {
	t.Helper()
	stream, err := admin.List(t.Context(), request)
	require.NoError(t, err)
	var entries []*pb.Entry
	for {
		page, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return entries
		}
		require.NoError(t, err)
		entries = append(entries, page.GetEntries()...)
	}
}

func rows(entries []*pb.Entry) []string {
	var all []string
	for _, e := range entries {
		all = append(all, e.GetName()+" "+e.GetState().String()[len("STATE_"):])
	}
	return all
}

func show(t *testing.T, a *fleettest.Authority, name string) *pb.ShowResponse {
	t.Helper()
	reply, err := a.Admin.Show(t.Context(), &pb.ShowRequest{Name: name})
	require.NoError(t, err)
	return reply
}

func actions(reply *pb.ShowResponse) []string {
	var all []string
	for _, item := range reply.GetHistory() {
		all = append(all, item.GetEvent().GetAction().String()[len("ACTION_"):])
	}
	return all
}

func revision(t *testing.T, a *fleettest.Authority) uint64 {
	t.Helper()
	status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
	require.NoError(t, err)
	return status.GetRevision()
}

func frontend(a *fleettest.Authority, name string) pb.FrontendServiceClient {
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: name})
	return pb.NewFrontendServiceClient(conn)
}

func offer(t *testing.T, via pb.FrontendServiceClient, id, text string) {
	t.Helper()
	reply, err := via.Offer(t.Context(), &pb.OfferRequest{Keys: []*pb.OfferedKey{{Id: []byte(id), Text: []byte(text)}}})
	require.NoError(t, err)
	require.Empty(t, reply.GetResults()[0].GetRefusal())
}

func requireKind(t *testing.T, err error, kind errkind.Kind, text string) {
	t.Helper()
	require.ErrorContains(t, err, text)
	require.Equal(t, kind, errkind.Of(err), "%v", err)
}
