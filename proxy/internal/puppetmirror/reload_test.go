//go:build unix

package puppetmirror

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestACommandThatHangsIsStopped(t *testing.T) {
	assert.EqualError(t, runCommand(t.Context(), "sleep 600", t.TempDir(), time.Millisecond), "it was stopped after 1ms")
}

func TestAFailureQuotesOnlyTheCommandsLastWords(t *testing.T) {
	err := runCommand(t.Context(), "printf '%09999d' 0; echo; echo no such unit >&2; exit 5", t.TempDir(), reloadTimeout)
	require.Error(t, err)
	assert.Regexp(t, `^exit status 5: 0{1,300} no such unit$`, err.Error())
}
