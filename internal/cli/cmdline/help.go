package cmdline

import (
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/base/display"
)

// help lays out a command's page. Description holds the prose and the examples.
func help(name string, command *cli.Command) string {
	var page strings.Builder
	table := display.Table{Indent: "  "}
	n, heading := node{name, command}, "Flags"
	if command.Action == nil {
		heading = "Commands"
	} else if len(command.Subcommands) > 0 {
		heading = "Commands and flags"
	}
	for _, child := range command.VisibleCommands() {
		table.Row(child.Name, child.Usage)
	}
	for _, flag := range n.flags() {
		table.Row(describeFlag(flag))
	}
	fmt.Fprintf(&page, "%s: %s\n\nUsage:\n  %s\n\n", name, command.Usage, n.synopsis())
	fmt.Fprintf(&page, "%s\n\n%s:\n%s", command.Description, heading, &table)
	return page.String()
}

// describeFlag follows urfave/cli in taking a word in backquotes as the value's name.
func describeFlag(flag cli.DocGenerationFlag) (spelling, meaning string) {
	spelling, meaning = "--"+strings.Join(flag.Names(), ", -"), strings.ReplaceAll(flag.GetUsage(), "`", "")
	if !flag.TakesValue() {
		return spelling, meaning
	}
	if parts := strings.Split(flag.GetUsage(), "`"); len(parts) > 2 {
		spelling += " " + parts[1]
	}
	if repeats(flag) {
		meaning += " (repeatable)"
	}
	if value := strings.Trim(flag.GetDefaultText(), `"`); value != "" {
		meaning += " (default " + value + ")"
	}
	return spelling, meaning
}
