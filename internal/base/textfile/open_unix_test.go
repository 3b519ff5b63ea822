//go:build unix

package textfile

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestANamedPipeNeverHangsARead(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pipe")
	require.NoError(t, unix.Mkfifo(path, 0o600))

	_, err := ReadRegular(path)
	require.ErrorContains(t, err, "not a regular file")

	written := make(chan error)
	go func() { written <- os.WriteFile(path, []byte("secret\n"), 0o600) }()
	secret, err := readWithin(time.Minute, path, maxSecretSize)
	require.NoError(t, err)
	require.NoError(t, <-written)
	assert.Equal(t, "secret\n", string(secret))

	_, err = readWithin(50*time.Millisecond, path, 100)
	require.ErrorContains(t, err, "is a named pipe", "with no writer")
	silent, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(t, err)
	defer silent.Close()
	_, err = readWithin(50*time.Millisecond, path, 100)
	require.ErrorContains(t, err, "is a named pipe", "with a writer that never ends")
}
