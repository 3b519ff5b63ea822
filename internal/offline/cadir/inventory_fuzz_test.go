package cadir

import (
	"bufio"
	"strings"
	"testing"
	"testing/iotest"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

func FuzzInventory(f *testing.F) {
	f.Add("0x0002 2024-01-02T03:04:05UTC 2029-01-02T03:04:05UTC /CN=web1\r\n0x0003 junk\r")
	f.Add("0x0a Jan  2 03:04:05 2024 GMT Jan  2 03:04:05 2029 GMT /O=x/CN=Puppet CA: a/OU=y\n")
	f.Add("1F 2024-01-02 03:04:05 +0100 2029-01-02 03:04:05 +0100 CN = a, O = b")
	f.Fuzz(func(t *testing.T, text string) {
		if len(text) >= maxLineSize || !utf8.ValidString(text) || strings.Contains(text, "\ufeff") {
			return
		}
		lines := bufio.NewScanner(iotest.OneByteReader(strings.NewReader(text)))
		lines.Split(splitLines)
		want := strings.Split(string(textfile.Normalize([]byte(text))), "\n")
		for i := 0; lines.Scan(); i++ {
			require.Equal(t, want[i], lines.Text())
			if strings.TrimSpace(lines.Text()) == "" {
				continue
			}
			line := parseLine(lines.Text())
			if line.Err != nil {
				continue
			}
			require.NotEmpty(t, line.Name)
			require.GreaterOrEqual(t, line.Serial.Sign(), 0)
			again := parseLine(line.String())
			require.NoError(t, again.Err)
			require.Zero(t, line.Serial.Cmp(again.Serial))
			require.Equal(t, strings.TrimSpace(line.Name), again.Name)
		}
		require.NoError(t, lines.Err())
	})
}
