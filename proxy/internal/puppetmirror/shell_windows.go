package puppetmirror

import (
	"context"
	"os/exec"
	"syscall"
)

// shell passes the line whole, because cmd.exe does not quote as Go does.
func shell(ctx context.Context, command string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "cmd.exe")
	cmd.SysProcAttr = &syscall.SysProcAttr{CmdLine: `cmd.exe /S /C "` + command + `"`}
	return cmd
}
