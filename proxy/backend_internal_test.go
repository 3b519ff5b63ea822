package proxy

import (
	"context"
	"crypto/sha256"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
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
		for range maxRequests {
			go func() { _ = backend.Submit(t.Context(), "", "web1", nil) }()
		}
		synctest.Wait()
		assert.Equal(t, errkind.Exhausted, errkind.Of(backend.Submit(t.Context(), "", "web1", nil)))
		_, err := backend.Renew(t.Context(), "", nil)
		assert.NoError(t, err)
	})
}

// slowPolicy keeps the requests of hosts named "slow" until their callers give up.
type slowPolicy struct{ puppetapi.Backend }

func (slowPolicy) Submit(ctx context.Context, _, name string, _ []byte) error {
	if name == "slow" {
		<-ctx.Done()
	}
	return ctx.Err()
}

func TestRequestsThatWaitForAPolicyProgramLeaveSlotsToTokens(t *testing.T) {
	secret, err := token.New([sha256.Size]byte{})
	require.NoError(t, err)
	key := fleettest.NewKey(t)
	synctest.Test(t, func(t *testing.T) {
		backend := limit(slowPolicy{})
		for range maxRequests + maxEnrolments {
			csr := fleettest.CSR(t, "slow", key)
			go func() { _ = backend.Submit(t.Context(), "", "slow", csr) }()
		}
		synctest.Wait()
		for _, password := range []string{secret.Reveal(), token.EncodeProof(secret.Prove(token.PuppetClaim("web1", nil)))} {
			require.NoError(t, backend.Submit(t.Context(), "", "web1", fleettest.CSRWithPassword(t, "web1", key, password)))
		}
		assert.Equal(t, errkind.Exhausted, errkind.Of(backend.Submit(t.Context(), "", "web1", fleettest.CSR(t, "web1", key))))
	})
}
