package finding_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheManualHasEveryCode(t *testing.T) {
	page, err := os.ReadFile("../../../docs/findings.md")
	require.NoError(t, err)
	manual := string(page)
	declared, codes := regexp.MustCompile(`Code: +"([a-z-]+)", Level:`), 0
	for _, dir := range []string{"../../../cmd", "../../../internal", "../../../proxy"} {
		require.NoError(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
				return err
			}
			source, err := os.ReadFile(path)
			for _, match := range declared.FindAllSubmatch(source, -1) {
				codes++
				listed := strings.Contains(manual, "`"+string(match[1])+"`")
				assert.True(t, listed, "docs/findings.md lacks %s, of %s", match[1], path)
			}
			return err
		}))
	}
	assert.Positive(t, codes)
}
