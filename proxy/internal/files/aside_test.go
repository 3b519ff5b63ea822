package files

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEachTextIsKeptOnceAndTheFileStays(t *testing.T) {
	dir := t.TempDir()
	path, aside := filepath.Join(dir, "crl.pem"), AsideIn(dir, "", nil)
	// The release named a copy's folder after its text.
	earlier := filepath.Join(dir, AsideName, "a7937b64b8caa58f", "crl.pem")
	require.NoError(t, os.MkdirAll(filepath.Dir(earlier), 0o700))
	require.NoError(t, os.WriteFile(earlier, []byte("first"), 0o600))

	for _, text := range []string{"first", "other", "first", "other"} {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		kept, err := aside.Copy(path, []byte(text))
		require.NoError(t, err)
		assert.True(t, Holds(kept, []byte(text)))
		assert.FileExists(t, path)
	}
	folders, err := os.ReadDir(filepath.Join(dir, AsideName))
	require.NoError(t, err)
	assert.Len(t, folders, 2)
}
