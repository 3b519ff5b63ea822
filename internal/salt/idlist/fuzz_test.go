package idlist

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

func FuzzList(f *testing.F) {
	f.Add("web1\n# old\n*.example.com\n", "db.example.com")
	f.Add("web\\d{,3}\\Z\n(?!db).*\n", "web12")
	f.Add("a)|(.*\n[!x]?\n\\Qa", "ab")
	f.Add("a.c\n.b.\nabc\n", "abc")
	f.Fuzz(func(t *testing.T, text, id string) {
		if len(text) > 1<<10 || strings.ContainsAny(text, "\r\ufeff") {
			return
		}
		list := parse("list", []byte(text))
		line, matched := list.Match(id)
		// The index and the prefixes must change nothing about trying each line in turn.
		var want textfile.Line
		for _, l := range textfile.Lines([]byte(text)) {
			e, _ := newEntry(l)
			if want.Number == 0 && (l.Text == id || glob.Match(l.Text, id) || e.regexp() != nil && e.regexp().MatchString(id)) {
				want = l
			}
			_, ok := list.Match(e.Text)
			require.True(t, ok, "a line does not match itself")
			if e.regexp() != nil && e.regexp().MatchString(id) {
				require.Equal(t, id, e.regexp().FindString(id), "an expression escaped its anchors")
			}
		}
		require.Equal(t, want, line)
		saved := parse("list", textfile.Normalize([]byte("\ufeff\r\n"+strings.ReplaceAll(text, "\n", " \r\n\r\n"))))
		savedLine, savedMatched := saved.Match(id)
		require.Equal(t, matched, savedMatched)
		require.Equal(t, line.Text, savedLine.Text)
		require.Equal(t, list.Problem == nil, saved.Problem == nil)
	})
}
