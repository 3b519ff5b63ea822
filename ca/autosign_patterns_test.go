package ca

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheFirstCoveringLineIsNamed(t *testing.T) {
	file := parsePatternFile([]byte("Web1.example.com\n*.example.com\nweb2.example.com\n*.db.example.org\nweb1.example.com\n*\n"))
	for name, want := range map[string]int{
		"web1.example.com": 1, "web2.example.com": 2, "example.com": 2, "a.b.db.example.org": 4, "xdb.example.org": 6,
	} {
		line, _ := file.match(name)
		assert.Equal(t, want, line.Number, name)
	}
}

func BenchmarkAutosignFile(b *testing.B) {
	for _, names := range []int{50, 50_000} {
		b.Run(fmt.Sprint(names), func(b *testing.B) {
			var text []byte
			for i := range names {
				text = fmt.Appendf(text, "web%06d.dc1.example.com\n", i)
			}
			path := filepath.Join(b.TempDir(), "autosign.conf")
			require.NoError(b, os.WriteFile(path, text, 0o600))
			autosign, err := NewAutosign(path, time.Second)
			require.NoError(b, err)
			require.Empty(b, autosign.Problems())
			last := &Request{}
			last.Name = fmt.Sprintf("web%06d.dc1.example.com", names-1)
			for b.Loop() {
				require.True(b, autosign.Decide(b.Context(), last).Sign)
			}
		})
	}
}
