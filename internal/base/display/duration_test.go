package display

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParseDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"90s": 90 * time.Second, "30d": 30 * day, "2y": 730 * day, "1w": 7 * day, "1.5d": 36 * time.Hour, "1y1d1h": 366*day + time.Hour,
	} {
		got, err := ParseDuration(text)
		require.NoError(t, err, text)
		assert.Equal(t, want, got, text)
	}
	for _, text := range []string{"", "30", "0", "0d", "-1h", "-1d", "d", "300y", "1 month"} {
		_, err := ParseDuration(text)
		assert.Error(t, err, text)
	}
}
