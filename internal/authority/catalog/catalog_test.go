package catalog

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestKeepDoesNotWaitForAQuery(t *testing.T) {
	c := New(nil, Source{})
	c.mu.Lock()
	c.Keep()
	c.mu.Unlock()
	require.NotZero(t, c.used.Load())
	c.Keep()
	require.Len(t, c.wanted, 1)
}
