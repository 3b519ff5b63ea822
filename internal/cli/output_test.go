package cli

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestProgressBarRubsItselfOut(t *testing.T) {
	var screen strings.Builder
	bar := &progressBar{to: &screen}
	bar.update("certificates", 1, 2)
	bar.update("inventory", 7, 0)
	bar.clear()
	lines := strings.Split(screen.String(), "\r")
	require.Equal(t, "certificates [===============               ] 1/2", lines[1])
	require.Regexp(t, `^inventory +7 +$`, lines[2])
	require.Len(t, lines[2], len(lines[1]))
	require.Equal(t, []string{strings.Repeat(" ", len("inventory    7")), ""}, lines[3:])
}
