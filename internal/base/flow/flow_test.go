package flow_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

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

func TestLatecomersShareTheNextRound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		results := make(chan error)
		group := flow.NewBatcher(func(inputs []string) ([]string, error) { return inputs, <-results })
		rounds, failures := make([][]string, 5), make([]error, 5)
		call := func(ctx context.Context, n int, input string) {
			go func() { rounds[n], failures[n] = group.Do(ctx, input) }()
			synctest.Wait()
		}
		impatient, leave := context.WithCancel(t.Context())
		errDown := errors.New("down")

		call(t.Context(), 0, "first")
		call(impatient, 1, "leaves")
		call(t.Context(), 2, "late")
		call(t.Context(), 3, "later")
		leave()
		synctest.Wait()
		results <- errDown
		results <- nil
		synctest.Wait()
		call(t.Context(), 4, "after a pause")
		results <- nil
		synctest.Wait()

		shared := []string{"leaves", "late", "later"}
		assert.Equal(t, [][]string{{"first"}, nil, shared, shared, {"after a pause"}}, rounds)
		assert.Equal(t, []error{errDown, context.Canceled, nil, nil, nil}, failures)
	})
}

func TestARoundThatHangsHoldsNobodyUpForLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var rounds atomic.Int32
		group := flow.NewBatcher(func([]string) (string, error) {
			if rounds.Add(1) == 1 {
				time.Sleep(time.Minute)
				return "", errors.New("timed out")
			}
			return "answer", nil
		})
		start := time.Now()
		var callers sync.WaitGroup
		for _, input := range []string{"in that round", "behind it"} {
			callers.Go(func() {
				answer, _ := group.Do(t.Context(), input)
				assert.Equal(t, "answer", answer, input)
			})
			synctest.Wait()
		}
		callers.Wait()
		assert.Less(t, time.Since(start), time.Second, "by the test's own clock")

		time.Sleep(time.Hour)
		answer, _ := group.Do(t.Context(), "after it has ended")
		assert.Equal(t, "answer", answer)
	})
}
