package flow_test

import (
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/fleetpki/fleetpki/internal/base/flow"
)

func TestBroadcastWakesEveryEarlierWaiterAndNoLaterOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var signal flow.Signal
		var woken atomic.Int32
		wait := func(next <-chan struct{}) {
			<-next
			woken.Add(1)
		}
		signal.Broadcast()
		go wait(signal.Next())
		busy := signal.Next()
		synctest.Wait()
		assert.Zero(t, woken.Load())

		signal.Broadcast()
		go wait(busy)
		go wait(signal.Next())
		synctest.Wait()
		assert.EqualValues(t, 2, woken.Load())

		signal.Broadcast()
		synctest.Wait()
		assert.EqualValues(t, 3, woken.Load())
	})
}
