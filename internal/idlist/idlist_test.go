package idlist_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/idlist"
)

func listOf(t *testing.T, text string) *idlist.File {
	t.Helper()
	path := filepath.Join(t.TempDir(), "list")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return &idlist.File{Path: path}
}

func TestMatch(t *testing.T) {
	tests := []struct {
		name, text, id string
		want           bool
	}{
		{"glob", "*.example.test\n", "a.b.example.test", true},
		{"regular expression", `web\d+`, "web12", true},
		{"anchored at the end", `web\d+`, "web12.evil", false},
		{"anchored at the start", `web\d+`, "xweb12", false},
		{"each alternative is anchored", "web|db", "web.evil", false},
		{"a stray bracket stays inside the anchors", "a)|(b", "a.evil", false},
		{"a final newline is part of the id", "web1", "web1\n", false},
		{"Python's repeat without a minimum", `web\d{,3}`, "web12", true},
		{"an escaped brace is no repeat", `web\{,3}`, "web{,3}", true},
		{"Python's end of text", `\Aweb\d+\Z`, "web12", true},
		{"case matters", "web1", "Web1", false},
		{"comment", "# web1\n#*", "#x", false},
		{"saved on Windows", "\ufeffweb1\r\n\r\n  db* \r\n", "web1", true},
		{"padded", "\ufeffweb1\r\n\r\n  db* \r\n", "db2", true},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			list := listOf(t, tt.text).Load()
			require.NoError(t, list.Problem)
			_, got := list.Match(tt.id)
			assert.Equal(t, tt.want, got)
		})
	}
}

func TestProblems(t *testing.T) {
	for _, line := range []string{"(?!db).*", "(?<!x)y", `(a)\1`} {
		require.ErrorContains(t, listOf(t, "ok\n"+line).Load().Problem, "line 2")
	}

	file := listOf(t, "*")
	require.NoError(t, os.Chmod(file.Path, 0o664))
	require.ErrorContains(t, file.Load().Problem, "chmod go-w")
	_, matched := file.Load().Match("web1")
	assert.False(t, matched)

	require.NoError(t, os.Remove(file.Path))
	require.ErrorContains(t, file.Load().Problem, "does not exist")
}
