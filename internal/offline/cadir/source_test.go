package cadir

import (
	"bufio"
	"math/big"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const fixture = "testdata/cadir-7"

func rewritten(t *testing.T, change func(string) string, names ...string) string {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS(fixture)))
	for _, name := range names {
		text, err := os.ReadFile(filepath.Join(dir, name))
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(change(string(text))), 0o600))
	}
	return dir
}

func TestFilesReadTheSameHoweverTheyWereSaved(t *testing.T) {
	clean, err := os.ReadFile(filepath.Join(fixture, InventoryFile))
	require.NoError(t, err)
	tests := []struct {
		name    string
		save    func(string) string
		recoded bool
	}{
		{"Notepad", func(s string) string { return "\ufeff" + strings.ReplaceAll(s, "\n", "\r\n") }, true},
		{"CRLF", func(s string) string { return strings.ReplaceAll(s, "\n", "\r\n") }, false},
		{"joined with marks", func(s string) string { return strings.ReplaceAll(s, "-----BEGIN", "\ufeff-----BEGIN") }, true},
		{"blank lines around", func(s string) string { return "\n\n" + s + "\n \n" }, false},
		{"old Mac", func(s string) string { return strings.ReplaceAll(s, "\n", "\r") }, true},
		{"PowerShell", func(s string) string {
			wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(s)
			return wide
		}, true},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			source, err := Open(rewritten(t, tt.save, InventoryFile, SerialFile, BundleFile, KeyFile, CRLFile))
			require.NoError(t, err)
			require.Equal(t, tt.recoded, source.Recoded)
			var lines strings.Builder
			require.NoError(t, source.Inventory(func(line Line) error {
				lines.WriteString(line.String() + "\n")
				return line.Err
			}))
			require.Equal(t, string(clean), lines.String())
			serial, err := source.NextSerial()
			require.NoError(t, err)
			require.EqualValues(t, 13, serial.Int64())
			lists, err := source.CRLs()
			require.NoError(t, err)
			require.Len(t, lists, 2)
		})
	}
}

func TestInventoryLinesOfEveryAge(t *testing.T) {
	want := Line{
		Serial: big.NewInt(0x2a), Name: "web 1",
		NotBefore: time.Date(2011, 3, 4, 5, 6, 7, 0, time.UTC), NotAfter: time.Date(2041, 3, 4, 5, 6, 7, 0, time.UTC),
	}
	for _, text := range []string{
		"0x002A 2011-03-04T05:06:07UTC 2041-03-04T05:06:07UTC /CN=web 1",
		"0x002a 2011-03-04T05:06:07GMT 2041-03-04T05:06:07GMT /O=Example Inc/CN=web 1/emailAddress=ops@example.test",
		"0x002a\t2011-03-04T06:06:07+01:00\t2041-03-04T05:06:07Z\tCN=web 1,O=Example",
		"0x002a 2011-03-04 05:06:07 UTC 2041-03-04 05:06:07 UTC /CN=web 1",
		"0x002a Fri Mar 04 05:06:07 UTC 2011 Mon Mar  4 05:06:07 UTC 2041 /CN=web 1",
	} {
		require.Equal(t, want, parseLine(text), text)
	}
	for _, text := range []string{"0x002a", "junk junk junk /CN=web", "0x002a 2011-03-04T05:06:07UTC 2041-03-04T05:06:07UTC /CN="} {
		require.Error(t, parseLine(text).Err, text)
	}
}

func TestOpenFollowsLinksAndKnowsWhatIsInside(t *testing.T) {
	cadir, ssldir := rewritten(t, nil), t.TempDir()
	link := filepath.Join(t.TempDir(), "link")
	if os.Symlink(cadir, filepath.Join(ssldir, "ca")) != nil {
		t.Skip("this user cannot make links")
	}
	require.NoError(t, os.Symlink(filepath.Join(cadir, SignedDir), link))
	source, err := Open(ssldir)
	require.NoError(t, err)
	require.True(t, source.Holds(filepath.Join(ssldir, "new")))
	require.True(t, source.Holds(filepath.Join(link, "new", "deeper")))
	require.False(t, source.Holds(cadir+"-new"))
}

func TestBundleWithAKeyIsNeverServed(t *testing.T) {
	key, err := os.ReadFile(filepath.Join(fixture, KeyFile))
	require.NoError(t, err)
	_, err = Open(rewritten(t, func(s string) string { return s + string(key) }, BundleFile))
	require.ErrorContains(t, err, "holds a private key")
}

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
