package presence

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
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
