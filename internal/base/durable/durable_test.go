package durable_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/durable"
)

func requireContent(t *testing.T, path, want string) {
	t.Helper()
	got, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}

func requireEntries(t *testing.T, dir string, want int) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Len(t, entries, want)
}

func TestWriteReplacesAndLeavesNothingElse(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, strings.Repeat("n", 255))
	require.NoError(t, durable.WriteFile(path, []byte("the longer first text"), 0o600))
	require.NoError(t, durable.WriteFile(path, []byte("second"), 0o600))
	requireContent(t, path, "second")
	requireEntries(t, dir, 1)
}

func TestFailedWriteKeepsWhatWasThere(t *testing.T) {
	dir, stage := t.TempDir(), t.TempDir()
	path := filepath.Join(dir, "crl.pem")
	require.NoError(t, durable.WriteFile(path, []byte("old"), 0o600))

	err := durable.File{Path: path, Data: []byte("new"), Mode: 0o600, StageDir: filepath.Join(stage, "missing")}.Write()
	require.ErrorIs(t, err, fs.ErrNotExist)
	require.ErrorContains(t, err, "crl.pem")

	require.Error(t, durable.File{Path: dir, Data: []byte("new"), Mode: 0o600, StageDir: stage}.Write())
	requireContent(t, path, "old")
	requireEntries(t, stage, 0)
}

func TestCurrent(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "ca.pem")
	require.NoError(t, durable.WriteFile(path, []byte("abc"), 0o644))
	tests := []struct {
		name string
		file durable.File
		want bool
	}{
		{"as written", durable.File{Path: path, Data: []byte("abc"), Mode: 0o644}, true},
		{"edited to the same length", durable.File{Path: path, Data: []byte("abd"), Mode: 0o644}, false},
		{"truncated", durable.File{Path: path, Data: []byte("abcd"), Mode: 0o644}, false},
		{"other mode", durable.File{Path: path, Data: []byte("abc"), Mode: 0o444}, false},
		{"missing", durable.File{Path: path + ".old", Mode: 0o644}, false},
		{"a directory", durable.File{Path: dir, Mode: 0o700}, false},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			got, err := tt.file.Current()
			require.NoError(t, err)
			require.Equal(t, tt.want, got)
		})
	}
}

func TestMkdirAllNamesAFileInTheWay(t *testing.T) {
	path := filepath.Join(t.TempDir(), "ssl")
	require.NoError(t, durable.WriteFile(path, nil, 0o600))
	require.ErrorContains(t, durable.MkdirAll(filepath.Join(path, "certs"), 0o755, nil), `ssl" is not a directory`)
}

func TestSetAsideNeverOverwrites(t *testing.T) {
	dir := t.TempDir()
	path, aside := filepath.Join(dir, strings.Repeat("n", 255)), filepath.Join(dir, "aside")
	moved := map[string]string{}
	for _, content := range []string{"first", "second", "third"} {
		require.NoError(t, durable.WriteFile(path, []byte(content), 0o600))
		to, err := durable.SetAside(path, aside)
		require.NoError(t, err)
		require.NoFileExists(t, path)
		require.Equal(t, filepath.Base(path), filepath.Base(to))
		moved[content] = to
	}
	for content, to := range moved {
		requireContent(t, to, content)
	}

	_, err := durable.SetAside(path, aside)
	require.ErrorIs(t, err, fs.ErrNotExist)
	requireEntries(t, aside, 3)
}

func TestSetAsideMovesADirectory(t *testing.T) {
	dir := t.TempDir()
	ssl := filepath.Join(dir, "ssl")
	require.NoError(t, durable.MkdirAll(ssl, 0o755, nil))
	require.NoError(t, durable.WriteFile(filepath.Join(ssl, "key.pem"), []byte("key"), 0o600))
	to, err := durable.SetAside(ssl+string(filepath.Separator), filepath.Join(dir, "aside"))
	require.NoError(t, err)
	requireContent(t, filepath.Join(to, "key.pem"), "key")
	require.NoDirExists(t, ssl)
}

func TestOverwriteLeavesExactlyTheNewText(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "mark")
	for _, text := range []string{"first", "again", "longer text", "short"} {
		require.NoError(t, durable.Overwrite(path, []byte(text), 0o600))
		requireContent(t, path, text)
	}
}
