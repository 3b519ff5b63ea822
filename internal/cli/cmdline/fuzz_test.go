package cmdline

import (
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

func FuzzConfig(f *testing.F) {
	f.Add("autosign: true\nname: [a, b]\n")
	f.Add("---\nLog_Level: &l debug\n---\nname:\n  - *l\n  - ~\n")
	f.Add("autosing: |\n  x\n? [a]\n: {b: c}\n")
	known := []string{"autosign", "name", "log-level"}
	f.Fuzz(func(t *testing.T, text string) {
		settings, err := parseConfig("file", textfile.Normalize([]byte(text)), known)
		if err != nil {
			require.ErrorAs(t, err, new(*UsageError))
		}
		for name, s := range settings {
			require.Contains(t, known, name)
			require.NotContains(t, s.values, "")
		}
		if utf8.ValidString(text) && !strings.ContainsAny(text, "\r\ufeff") {
			saved, savedErr := parseConfig("file", textfile.Normalize([]byte("\ufeff"+strings.ReplaceAll(text, "\n", "\r\n"))), known)
			require.Equal(t, err == nil, savedErr == nil)
			require.Equal(t, settings, saved)
		}
	})
}
