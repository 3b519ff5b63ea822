package cmdline

import (
	"fmt"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
)

// Variable is an environment variable that the command tree does not show.
type Variable struct{ Name, Meaning string }

var escapeMarkdown = strings.NewReplacer(`\`, `\\`, "|", `\|`, "*", `\*`, "<", `\<`, "[", `\[`).Replace

// Reference returns the Markdown sections that list every command and flag.
func Reference(root *cli.Command, environment []Variable) string {
	var page strings.Builder
	top := node{root.Name, root}
	shared := top.sharedFlags()
	page.WriteString("## Every command\n")
	writeFlagTable(&page, shared, false)
	page.WriteString("\n| Variable | Meaning |\n|---|---|\n")
	for _, v := range environment {
		fmt.Fprintf(&page, "| `%s` | %s |\n", v.Name, escapeMarkdown(v.Meaning))
	}
	for _, n := range top.runnable() {
		fmt.Fprintf(&page, "\n## %s\n\n`%s`: %s.\n", strings.TrimPrefix(n.name, root.Name+" "), n.synopsis(), escapeMarkdown(n.Usage))
		if n.SkipFlagParsing {
			// Only its description knows its options.
			fmt.Fprintf(&page, "\n```text\n%s\n```\n", strings.TrimSpace(n.Description))
		}
		flags := n.flags()
		if !n.configurable() {
			flags = slices.DeleteFunc(flags, func(flag cli.DocGenerationFlag) bool {
				return slices.ContainsFunc(shared, func(other cli.DocGenerationFlag) bool { return other.Names()[0] == flag.Names()[0] })
			})
		}
		writeFlagTable(&page, flags, n.configurable())
	}
	return page.String()
}

func writeFlagTable(page *strings.Builder, flags []cli.DocGenerationFlag, configurable bool) {
	switch {
	case len(flags) == 0:
		return
	case configurable:
		page.WriteString("\n| Flag | Key | Variable | Meaning |\n|---|---|---|---|\n")
	default:
		page.WriteString("\n| Flag | Meaning |\n|---|---|\n")
	}
	for _, flag := range flags {
		spelling, meaning := describeFlag(flag)
		fmt.Fprintf(page, "| `%s` |", strings.ReplaceAll(spelling, "|", `\|`))
		if name := flag.Names()[0]; configurable {
			if name != "config" {
				fmt.Fprintf(page, " `%s`", name)
			}
			fmt.Fprintf(page, " | `%s` |", variable(name))
		}
		fmt.Fprintf(page, " %s |\n", escapeMarkdown(meaning))
	}
}
