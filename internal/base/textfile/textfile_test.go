package textfile_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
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
		{"files joined with their marks", "\ufeffa\r\n\ufeffb\n\ufeffc", "a\nb\nc"},
		{"UTF-16 files joined", "\xff\xfea\x00\n\x00\xff\xfeb\x00", "a\nb"},
		{"Windows-1252 is left alone", "f\xfcr", "f\xfcr"},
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

func saved(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestALineThatWasSavedBadlyIsNamed(t *testing.T) {
	tests := []struct {
		name, text, want string
		anyFormat        bool
	}{
		{"PowerShell added to UTF-8", "a\nb\x00\r\x00\n\x00", "line 2 mixes UTF-16", true},
		{"a shell added to UTF-16", "\xff\xfea\x00\n\x00db0\n", "line 2 mixes UTF-16", true},
		{"a comment in Windows-1252", "a\r\n# f\xfcr\r\n", "line 2 is not UTF-8; save the file as UTF-8", false},
		{"a terminal's colour", "\x1b[0ma", "line 1 holds the invisible character U+001B", false},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			_, err := textfile.ReadUTF8(saved(t, tt.text), 100)
			require.ErrorContains(t, err, tt.want)
			_, err = textfile.Read(saved(t, tt.text), 100)
			require.Equal(t, tt.anyFormat, err != nil)
		})
	}
	text, err := textfile.ReadUTF8(saved(t, "# 東京 ਪੰਜਾਬ\n\x1a"), 100)
	require.NoError(t, err)
	require.Equal(t, "# 東京 ਪੰਜਾਬ\n", string(text))
}

func TestASecretReadsTheSameHoweverItWasSaved(t *testing.T) {
	for text, refusal := range map[string]string{
		"a b":                           "",
		"\ufeffa b\r\n\r\n":             "",
		"a b \r\n":                      "",
		"\n\ta b\n  \n\x1a":             "",
		"\xff\xfea\x00 \x00b\x00\n\x00": "",
		"\n":                            "has 0 lines",
		"a\nb\n":                        "has 2 lines",
		"a\x00 \x00b\x00\r\x00\n\x00":   "UTF-16 without a byte order mark",
		"a b\xfc":                       "is not UTF-8",
		"a\u200b b":                     "invisible character U+200B",
	} {
		secret, err := textfile.ReadSecret(saved(t, text))
		if err == nil {
			secret, err = textfile.NewSecret(secret)
		}
		if refusal != "" {
			require.ErrorContains(t, err, refusal)
			continue
		}
		require.NoError(t, err)
		require.Equal(t, "a b", secret, "%q", text)
	}
}

func TestASecretThatWasSetWithItsSpacesStillOpens(t *testing.T) {
	given, err := textfile.ReadSecret(saved(t, "a b \r\n"))
	require.NoError(t, err)
	require.Equal(t, []string{"a b ", "a b"}, textfile.Spellings(given))
	require.Equal(t, []string{"a b"}, textfile.Spellings("a b"), "a wrong PIN must cost one try")
}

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
