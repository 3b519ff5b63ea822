package events_test

import (
	"bufio"
	"context"
	"io"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/events"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestHubOutlastsAStoreThatCannotBeRead(t *testing.T) {
	made := fleettest.StartAuthority(t)
	made.Stop()
	a, err := authority.Open(t.Context(), made.Options)
	require.NoError(t, err)
	log, logWriter := io.Pipe()
	hub := events.NewHub(a, slog.New(slog.NewTextHandler(logWriter, nil)))
	require.NoError(t, a.Close())

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	go func() { _ = logWriter.CloseWithError(hub.Run(ctx)) }()
	lines := bufio.NewScanner(log)
	require.True(t, lines.Scan(), "the hub gave up: %v", lines.Err())
	require.Contains(t, lines.Text(), "wait until the store can be read")
	stop()
	require.False(t, lines.Scan())
	require.NoError(t, lines.Err())
}
