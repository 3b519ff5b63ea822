package gather_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/fleetpki/fleetpki/internal/gather"
)

func TestLatecomersShareTheNextRound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		results := make(chan error)
		group := gather.New(func(inputs []string) ([]string, error) { return inputs, <-results })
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
