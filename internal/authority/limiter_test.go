package authority

import (
	"log/slog"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

func openFresh(t *testing.T, opts Options) *Authority {
	t.Helper()
	opts.Dir = filepath.Join(t.TempDir(), "authority")
	err := InitDir(t.Context(), opts.Dir)
	require.NoError(t, err)
	a, err := Open(t.Context(), opts)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, a.Close()) })
	return a
}

func TestRefusalsDoNotFillTheLog(t *testing.T) {
	var log strings.Builder
	a := openFresh(t, Options{Logger: slog.New(slog.NewTextHandler(&log, nil))})
	for range 200 {
		require.Error(t, a.Submit(t.Context(), commit.Anyone("192.0.2.1"), "web1", nil))
	}
	assert.InDelta(t, 120, strings.Count(log.String(), "msg=refused"), 20)
}

func TestAPanicUndoesItsChangeAlone(t *testing.T) {
	a := openFresh(t, Options{})
	_, err := a.commit.Change(t.Context(), commit.Itself, func(tx *state.Tx) error {
		tx.PutHost(&pb.Host{Name: "web1", Request: &pb.Request{}})
		panic("a bug")
	})
	require.ErrorContains(t, err, "a bug")
	_, err = a.Host(t.Context(), "web1")
	require.Equal(t, errkind.NotFound, errkind.Of(err))
	_, err = a.commit.Change(t.Context(), commit.Itself, func(*state.Tx) error { return nil })
	require.NoError(t, err)
}
