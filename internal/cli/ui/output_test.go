package ui

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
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
