package proxy

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// stuckBackend renews at once, and never finishes a submission.
type stuckBackend struct{ puppetapi.Backend }

func (stuckBackend) Submit(ctx context.Context, _, _ string, _ []byte) error {
	<-ctx.Done()
	return ctx.Err()
}

func (stuckBackend) Renew(_ context.Context, _ string, der []byte) ([]byte, error) { return der, nil }

func TestAFloodOfRequestsLeavesStreamsForRenewals(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		backend := limit(stuckBackend{})
		for range maxEnrolments {
			go func() { _ = backend.Submit(t.Context(), "", "web1", nil) }()
		}
		synctest.Wait()
		assert.Equal(t, errkind.Exhausted, errkind.Of(backend.Submit(t.Context(), "", "web1", nil)))
		_, err := backend.Renew(t.Context(), "", nil)
		assert.NoError(t, err)
	})
}
