package cli

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestALargeHeapDoesNotDouble(t *testing.T) {
	t.Parallel()
	for live, percent := range map[uint64]int{0: 100, 20 << 20: 100, 80 << 20: 50, 125 << 20: 32, 8 << 30: 25} {
		require.Equal(t, percent, gcPercentFor(live), "%d bytes", live)
	}
}
