package textfile_test

import (
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

func TestCacheFollowsEdits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path, parses := filepath.Join(t.TempDir(), "list"), 0
		var cache textfile.Cache[string]
		loadAfter := func(text string, modified time.Time) string {
			require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
			require.NoError(t, os.Chtimes(path, modified, modified))
			info, err := os.Stat(path)
			require.NoError(t, err)
			parsed, err := cache.Load(path, info, 100, func(text []byte) string {
				parses++
				return string(text)
			})
			require.NoError(t, err)
			return parsed
		}
		now, old := time.Now(), time.Now().Add(-time.Hour)
		require.Equal(t, "a", loadAfter("a", now))
		require.Equal(t, "b", loadAfter("b", now), "two writes in one tick of the clock")
		require.Equal(t, "b", loadAfter("b", old))
		require.Equal(t, 2, parses)
		require.Equal(t, "b", loadAfter("c", old), "a file that looks the same is not read")
		time.Sleep(time.Second)
		require.Equal(t, "c", loadAfter("c", old))
		require.Equal(t, "longer", loadAfter("longer", old))
	})
}
