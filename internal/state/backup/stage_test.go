package backup

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestABackupRemovesOnlyWhatKilledOnesLeft(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	running, release, err := stage(dir)
	require.NoError(t, err)
	defer release()
	defer running.Close()
	leave := func(name string, age time.Duration) string {
		path := filepath.Join(dir, name)
		require.NoError(t, os.WriteFile(path, []byte("half"), 0o600))
		require.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(-age)))
		return path
	}
	leave(".fleetpki-backup-1.tmp", 0)
	leave(".fleetpki-2.tmp", 2*unlockedAge)
	kept := []string{running.Name(), leave(".fleetpki-3.tmp", time.Minute), leave("notes.tmp", 2*unlockedAge)}

	next, releaseNext, err := stage(dir)
	require.NoError(t, err)
	defer releaseNext()
	defer next.Close()
	left, err := filepath.Glob(filepath.Join(dir, "*"))
	require.NoError(t, err)
	require.ElementsMatch(t, append(kept, next.Name()), left)
}
