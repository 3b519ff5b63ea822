package display

import (
	"encoding/json"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var awkward = []struct{ name, text, shown string }{
	{"host name", "web1.example.test", "web1.example.test"},
	{"Cyrillic", "узел1", "узел1"},
	{"empty", "", `""`},
	{"two words", "web1  accepted", `"web1  accepted"`},
	{"shell syntax", "it's;$HOME*", "it's;$HOME*"},
	{"colour", "\x1b[31m'red\\", `"\x1b[31m'red\\"`},
	{"forged line", "a\nb", `"a\nb"`},
	{"right-to-left override", "a\u202e1", `"a\u202e1"`},
	{"C1 control and DEL", "\u009b\x7f", `"\u009b\x7f"`},
	{"invisible letter", "web1\u3164", `"web1\u3164"`},
	{"tag character", "a\U000e0041", `"a\U000e0041"`},
}

func TestName(t *testing.T) {
	for _, tt := range awkward {
		t.Run(tt.name, func(t *testing.T) { assert.Equal(t, tt.shown, Name(tt.text)) })
	}
}

func TestTextEscapesWithoutQuoting(t *testing.T) {
	assert.Equal(t, `say "hi"\r\xff`, Text("say \"hi\"\r\xff"))
}

func TestShellGivesBackTheWord(t *testing.T) {
	bash, err := exec.LookPath("bash")
	if err != nil {
		t.Skip("bash is not installed")
	}
	for _, tt := range awkward {
		t.Run(tt.name, func(t *testing.T) {
			line := Shell("printf", "<%s>", tt.text)
			assert.False(t, strings.ContainsFunc(line, hidden))
			out, err := exec.CommandContext(t.Context(), bash, "-c", line).Output()
			require.NoError(t, err)
			assert.Equal(t, "<"+tt.text+">", string(out))
		})
	}
}

func TestJSONKeepsTheValue(t *testing.T) {
	for _, tt := range awkward {
		t.Run(tt.name, func(t *testing.T) {
			encoded, err := json.Marshal(tt.text)
			require.NoError(t, err)
			escaped := JSON(encoded)
			assert.False(t, strings.ContainsFunc(string(escaped), hidden))
			var got string
			require.NoError(t, json.Unmarshal(escaped, &got))
			assert.Equal(t, tt.text, got)
		})
	}
}

func TestTableAlignsByTerminalCells(t *testing.T) {
	long := strings.Repeat("x", 255)
	var table Table
	table.Row("NAME", "STATE", "NOTE")
	table.Row("東京都", "pending", "")
	table.Row("e\u0301", "denied", "\x1b[2J")
	table.Row(long, "denied")
	assert.Equal(t, "NAME    STATE    NOTE\n"+
		"東京都  pending\n"+
		"e\u0301       denied   \\x1b[2J\n"+
		long+"  denied\n", table.String())
}

func TestFew(t *testing.T) {
	names := []string{"a", "b c", "d"}
	assert.Empty(t, Few(nil, 2, 0))
	assert.Equal(t, []string{"a", `"b c"`, "d"}, Few(names, 3, 3))
	assert.Equal(t, []string{"a", "and 2 more"}, Few(names, 1, 3))
	assert.Equal(t, []string{"a", "and 8 more"}, Few(names[:1], 2, 9))
	assert.Equal(t, []string{"a", "and more"}, Few(names[:1], 2, Uncounted))
}
