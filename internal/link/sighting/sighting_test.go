package sighting

import (
	"io"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

func TestALogKeepsWhatIsNotStoredAndAdmitsWhatItMissed(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var l Log
		assert.Zero(t, l.Pulse())
		time.Sleep(Interval)
		for i := range capacity {
			l.Note(Key{Name: strconv.Itoa(i)})
		}
		assert.Equal(t, Interval, l.Pulse())
		l.Note(Key{Name: "one too many"})
		assert.Zero(t, l.Pulse())
		time.Sleep(stall + Interval)
		assert.Zero(t, l.Pulse(), "after a standstill")

		require.Error(t, l.Flush(func([]*pb.Sighting, bool) error { return io.ErrClosedPipe }))
		stored := 0
		require.NoError(t, l.Flush(func(batch []*pb.Sighting, last bool) error {
			stored += len(batch)
			assert.Len(t, batch, MaxBatch)
			assert.Equal(t, stored == capacity, last)
			assert.Equal(t, stall+Interval, batch[0].GetAge().AsDuration())
			return nil
		}))
		assert.Equal(t, capacity, stored)
	})
}
