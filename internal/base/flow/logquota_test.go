package flow

import (
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestAFloodIsCutShortAndCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		var q LogQuota
		logger := slog.New(slog.NewTextHandler(&log, nil))
		for range 5000 {
			q.Spend(logger).Info("refused")
		}
		assert.Equal(t, 100, strings.Count(log.String(), "\n"))
		time.Sleep(interval)
		q.Spend(logger).Info("refused")
		assert.Contains(t, log.String(), "lines_skipped=4900")
	})
}
