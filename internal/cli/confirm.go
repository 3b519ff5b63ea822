package cli

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
)

// confirm returns nil if the operator agrees to the command's acting on entries.
func confirm(c *cli.Context, entries []*pb.Entry) error {
	table, names := display.Table{Indent: "  "}, map[string]bool{}
	for _, entry := range entries {
		table.Row(display.Name(entry.GetName()), display.Word(entry.GetKind()), display.Word(entry.GetState()))
		names[entry.GetName()] = true
	}
	action := c.Command.Name + " " + plural(len(names), "name")
	if !term.IsTerminal(int(os.Stdin.Fd())) {
		return cmdline.Usagef("a glob would %s, so nothing was changed; review them with --dry-run, then add --yes", action)
	}
	fmt.Fprintf(c.App.ErrWriter, "%sThis will %s, and cannot be undone. Go on? [y/N] ", &table, action)
	answer, _ := bufio.NewReader(os.Stdin).ReadString('\n')
	if answer = strings.ToLower(strings.TrimSpace(answer)); answer != "y" && answer != "yes" {
		return errors.New("not confirmed, so nothing was changed")
	}
	return nil
}
