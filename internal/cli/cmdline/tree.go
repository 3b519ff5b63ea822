package cmdline

import (
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
)

// node is a command with its full name, such as "fleetpki token create".
type node struct {
	name string
	*cli.Command
}

func (n node) children() []node {
	var children []node
	for _, child := range n.VisibleCommands() {
		children = append(children, node{n.name + " " + child.Name, child})
	}
	return children
}

// runnable lists the visible commands from n down that do more than group others.
func (n node) runnable() []node {
	var found []node
	if n.Action != nil {
		found = append(found, n)
	}
	for _, child := range n.children() {
		found = append(found, child.runnable()...)
	}
	return found
}

func (n node) synopsis() string {
	switch own := strings.TrimSpace("[flags] " + n.ArgsUsage); {
	case n.Action == nil:
		return n.name + " COMMAND [flags]"
	case len(n.Subcommands) > 0:
		return n.name + " [COMMAND] " + own
	default:
		return n.name + " " + own
	}
}

func (n node) flags() []cli.DocGenerationFlag {
	var flags []cli.DocGenerationFlag
	for _, flag := range n.VisibleFlags() {
		if documented, ok := flag.(cli.DocGenerationFlag); ok {
			flags = append(flags, documented)
		}
	}
	return flags
}

// sharedFlags are those that every command below n takes.
func (n node) sharedFlags() []cli.DocGenerationFlag {
	commands := n.runnable()
	return slices.DeleteFunc(commands[0].flags(), func(flag cli.DocGenerationFlag) bool {
		return slices.ContainsFunc(commands, func(other node) bool { return !slices.Contains(flagNames(other.Flags), flag.Names()[0]) })
	})
}

// configurable reports whether the command went through [Configurable].
func (n node) configurable() bool {
	return n.Before != nil && slices.Contains(flagNames(n.Flags), "config")
}
