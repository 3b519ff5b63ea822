package textfile_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/textfile"
)

func TestNormalize(t *testing.T) {
	tests := []struct{ name, in, want string }{
		{"empty", "", ""},
		{"plain", "a\nb\n", "a\nb\n"},
		{"saved by Notepad", "\ufeffa\r\nb\r\n", "a\nb\n"},
		{"lone carriage returns", "a\rb\r\r\n", "a\nb\n\n"},
		{"redirected in PowerShell", "\xff\xfea\x00\x43\x04\r\x00\n\x00", "aу\n"},
		{"big-endian with a surrogate pair", "\xfe\xff\xd8\x3d\xdd\x11", "\U0001f511"},
		{"UTF-16 cut short", "\xff\xfea\x00b", "a\ufffd"},
		{"mark alone", "\xff\xfe", ""},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			in := []byte(tt.in)
			require.Equal(t, tt.want, string(textfile.Normalize(in)))
			require.Equal(t, tt.in, string(in))
		})
	}
}

func TestRead(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "token")
	require.NoError(t, os.WriteFile(path, []byte("abc\r\n"), 0o600))

	data, err := textfile.Read(path, 5)
	require.NoError(t, err)
	require.Equal(t, "abc\n", string(data))

	_, err = textfile.Read(path, 4)
	require.ErrorContains(t, err, "larger than 4 bytes")
	_, err = textfile.Read(dir, 5)
	require.ErrorContains(t, err, "is a directory")
	_, err = textfile.Read(path+"s", 5)
	require.ErrorIs(t, err, fs.ErrNotExist)
	require.ErrorContains(t, err, "tokens")
}

func TestLines(t *testing.T) {
	got := textfile.Lines([]byte("\ufeff# hosts\r\n\r\n  web1 \r\n\t# off\r\ndb#1"))
	require.Equal(t, []textfile.Line{{Number: 3, Text: "web1"}, {Number: 5, Text: "db#1"}}, got)
}
