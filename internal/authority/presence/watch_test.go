package presence

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/salt/idlist"
)

func TestSilenceIsTheWatchedTimeSinceTheLastSighting(t *testing.T) {
	t.Parallel()
	at := func(hour int) time.Time { return time.Date(2030, 1, 1, hour, 0, 0, 0, time.UTC) }
	for name, tt := range map[string]struct{ last, from, to, want int }{
		"spans add up, and the break does not": {last: 4, from: 50, to: 57, want: 13},
		"just after a break, only the rest":    {last: 4, from: 50, to: 55, want: 5},
		"seen in the break":                    {last: 20, from: 50, to: 57, want: 7},
		"the clock went back":                  {last: 0, from: 2, to: 9, want: 9},
	} {
		w := &watch{before: []*pb.Span{span(at(0), at(10))}, from: at(tt.from), to: at(tt.to)}
		want := time.Duration(tt.want) * time.Hour
		assert.Empty(t, w.doubt(at(tt.last), want), name)
		assert.NotEmpty(t, w.doubt(at(tt.last), want+time.Second), name)
	}
}

func TestAMinionThatNoMasterServesIsNotKnownToBeSilent(t *testing.T) {
	t.Parallel()
	now := time.Date(2030, 1, 9, 0, 0, 0, 0, time.UTC)
	from := now.Add(-48 * time.Hour)
	w := &Watch{now: now, kinds: map[pb.Kind]*watch{pb.Kind_KIND_SALT: {from: from, to: now}}, scopes: []idlist.Scope{{"eu-*"}, {"us-*"}}}
	assert.Empty(t, w.doubt(&part{kind: pb.Kind_KIND_SALT, name: "us-web", since: from}, time.Hour))
	assert.Contains(t, w.doubt(&part{kind: pb.Kind_KIND_SALT, name: "db1", since: from}, time.Hour), "--salt-keys")
}
