package files

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/fleetpki/fleetpki/internal/base/flow"
)

func TestALoopMissesNoSignalAndRetriesEarly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var link flow.Signal
		var rounds atomic.Int32
		go Loop(t.Context(), make(chan struct{}, 1), time.Second, func(context.Context) (time.Duration, bool) {
			round := rounds.Add(1)
			if round == 1 {
				link.Broadcast()
			}
			return time.Hour, round == 2
		}, link.Next)
		after := func(d time.Duration) int {
			time.Sleep(d)
			synctest.Wait()
			return int(rounds.Load())
		}
		assert.Equal(t, 2, after(0), "the signal fired during the first round")
		assert.Equal(t, 3, after(time.Minute), "the second failed")
		assert.Equal(t, 4, after(time.Hour))
	})
}
