package cli

import (
	"io"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
)

func TestExampleConfigsParse(t *testing.T) {
	commentedSetting := regexp.MustCompile(`(?m)^#([a-z])`)
	for command, file := range map[string]string{"serve": "authority.yaml", "frontend": "frontend.yaml"} {
		t.Run(file, func(t *testing.T) {
			logLevel := func(config string) (level string) {
				root := rootCommand()
				root.Command(command).Action = func(c *cli.Context) error {
					level = cmdline.Value[string](c, "log-level")
					return nil
				}
				require.NoError(t, cmdline.Run(t.Context(), root, []string{command, "--config", config}, io.Discard, io.Discard))
				return level
			}
			shipped, uncommented := filepath.Join("../../packaging/config", file), filepath.Join(t.TempDir(), file)
			text, err := os.ReadFile(shipped)
			require.NoError(t, err)
			require.NoError(t, os.WriteFile(uncommented, commentedSetting.ReplaceAll(text, []byte("$1")), 0o600))
			require.Equal(t, "info", logLevel(shipped))
			require.Equal(t, "debug", logLevel(uncommented))
		})
	}
}
