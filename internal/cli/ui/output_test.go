package ui

import (
	"flag"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/urfave/cli/v2"
)

func TestProgressBarRubsItselfOut(t *testing.T) {
	var screen strings.Builder
	bar := &ProgressBar{to: &screen}
	bar.Update("certificates", 1, 2)
	bar.Update("inventory", 7, 0)
	bar.Clear()
	lines := strings.Split(screen.String(), "\r")
	require.Equal(t, "certificates [===============               ] 1/2", lines[1])
	require.Regexp(t, `^inventory +7 +$`, lines[2])
	require.Len(t, lines[2], len(lines[1]))
	require.Equal(t, []string{strings.Repeat(" ", len("inventory    7")), ""}, lines[3:])
}

func TestAResultIsTextOrJSONButNeverBoth(t *testing.T) {
	tests := []struct {
		name           string
		json           bool
		items          []string
		stdout, stderr string
	}{
		{"text", false, []string{"web\x1b1"}, "Hosts\n  Count  some\nNAME\nweb\\x1b1\n", ""},
		{"text without rows", false, nil, "Hosts\n  Count  some\n", "None.\n"},
		{"JSON", true, []string{"<web\u202e1>"}, `["<web\u202e1>"]` + "\n", ""},
		{"JSON without rows", true, nil, "[]\n", ""},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			var stdout, stderr strings.Builder
			flags := &flag.FlagSet{}
			flags.Bool("json", tt.json, "")
			c := cli.NewContext(&cli.App{Writer: &stdout, ErrWriter: &stderr}, flags, nil)

			Printf(c, "Hosts\n%s", Facts{{"Count", "some"}, {"Not known", ""}})
			require.NoError(t, List(c, tt.items, "None.", []string{"NAME"}, func(name string) []string { return []string{name} }))

			require.Equal(t, tt.stdout, stdout.String())
			require.Equal(t, tt.stderr, stderr.String())
		})
	}
}
