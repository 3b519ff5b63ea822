package cli

import (
	"cmp"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/base/display"
)

func dataDir(c *cli.Context) string {
	return cmp.Or(c.String("dir"), os.Getenv("FLEETPKI_DIR"), defaultDir(c.Command))
}

// defaultDir gives a frontend a directory of its own, so that it can share a
// machine with the authority.
func defaultDir(command *cli.Command) string {
	name := "fleetpki"
	if command.Name == "frontend" {
		name = "fleetpki-frontend"
	}
	system := filepath.Join("/var/lib", name)
	if runtime.GOOS != "windows" && (os.Geteuid() == 0 || readable(system)) {
		return system
	}
	home, err := os.UserConfigDir()
	if err != nil {
		return system
	}
	return filepath.Join(home, name)
}

func readable(dir string) bool {
	_, err := os.ReadDir(dir)
	return err == nil
}

func absolute(path string) string {
	if abs, err := filepath.Abs(path); err == nil {
		return abs
	}
	return path
}

// commandLine returns a command to suggest, which works when pasted into
// another shell on this machine: one without our FLEETPKI_DIR.
func commandLine(c *cli.Context, words ...string) string {
	if dir := absolute(dataDir(c)); dir != defaultDir(c.Command) {
		end := slices.Index(words, "--")
		if end < 0 {
			end = len(words)
		}
		words = slices.Concat(words[:end], []string{"--dir", dir}, words[end:])
	}
	program := os.Args[0]
	if calledAsSaltKey(program) {
		program = "fleetpki"
	}
	return display.Shell(append([]string{program}, words...)...)
}
