package idlist_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/salt/idlist"
)

func listOf(t testing.TB, text string) *idlist.File {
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
		{"a final newline is part of the id", "web1", "web1\n", false},
		{"Python's repeat without a minimum", `web\d{,3}`, "web12", true},
		{"an escaped brace is no repeat", `web\{,3}`, "web{,3}", true},
		{"Python's end of text", `\Aweb\d+\Z`, "web12", true},
		{"a dot is any character, as in Salt", "web1.example.test", "web1-exampleétest", true},
		{"but not a line break", "a.b", "a\nb", false},
		{"a dot in the id is no wildcard", "web1-a\nweb2.a", "web1.a", false},
		{"escaped dots", `web1\.a`, "web1.a", true},
		{"a flag before the text", `(?i)web1`, "WEB1", true},
		{"case matters", "web1", "Web1", false},
		{"comment", "# web1\n#*", "#x", false},
		{"saved on Windows", "\ufeffweb1\r\n\r\n  db* \r\n", "web1", true},
		{"joined to a file with a mark", "a\n\ufeffdb1\n", "db1", true},
		{"a comment in Windows-1252", "# f\xfcr\ndb1", "db1", true},
		{"a space that is meant", "my[ ]host", "my host", true},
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

func TestTheFirstMatchingLineIsNamed(t *testing.T) {
	list := listOf(t, "a.b.c\nweb*\nweb1\na-b.c\ndb1\ndb*\ndb1\n").Load()
	for id, want := range map[string]int{"a-b.c": 1, "web1": 2, "db1": 5, "db2": 6} {
		line, _ := list.Match(id)
		assert.Equal(t, want, line.Number, id)
	}
}

func BenchmarkPlainIDs(b *testing.B) {
	for _, ids := range []int{50, 50_000} {
		b.Run(fmt.Sprint(ids), func(b *testing.B) {
			var text strings.Builder
			for i := range ids {
				fmt.Fprintf(&text, "web%06d.dc1.example.com\n", i)
			}
			file, last := listOf(b, text.String()), fmt.Sprintf("web%06d.dc1.example.com", ids-1)
			require.NoError(b, file.Load().Problem)
			for b.Loop() {
				_, found := file.Load().Match(last)
				require.True(b, found)
			}
		})
	}
}

func TestProblems(t *testing.T) {
	for line, cause := range map[string]string{
		"(?!db).*": "look-around", "(?<!x)y": "look-around", `(a)\1`: "back-reference",
		"db2  # stolen": "a line of its own", "db1,db2": `with "," in it`, `"db1"`: "without quotes", "- db1": `with " " in it`,
		"a)|(b": "neither a glob nor", "db[0-9": "neither a glob nor", "*.(dev|test).example": "neither a glob nor",
		"d\x00b\x00\r\x00\n\x00": "UTF-16", "b\xfcro": "not UTF-8", "db1\u200b": "U+200B",
	} {
		list := listOf(t, "ok\n"+line).Load()
		require.ErrorContains(t, list.Problem, "line 2")
		require.ErrorContains(t, list.Problem, cause)
		_, matched := list.Match("ok")
		assert.True(t, matched, "the other lines still count")
		_, matched = list.Match("a.evil")
		assert.False(t, matched)
	}
	for _, added := range []string{"db0\n", "db12\n", "db12\r\n", "*\n"} {
		require.ErrorContains(t, listOf(t, "\xff\xfea\x00\n\x00"+added).Load().Problem, "line 2")
	}

	file := listOf(t, "*")
	require.NoError(t, os.Chmod(file.Path, 0o664))
	require.ErrorContains(t, file.Load().Problem, "chmod go-w")
	_, matched := file.Load().Match("web1")
	assert.False(t, matched)

	require.NoError(t, os.Remove(file.Path))
	require.ErrorContains(t, file.Load().Problem, "does not exist")
}
