package cmdline

import (
	"fmt"
	"regexp"
	"slices"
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

// Unescaped, these would be typeset, and an example could not be pasted.
var escapeRoff = strings.NewReplacer(`\`, `\e`, "-", `\-`, "'", `\(aq`, "`", `\(ga`, `"`, `\(dq`, "^", `\(ha`, "~", `\(ti`).Replace

// ManPages maps file names to pages of section 1: one for root, and one for each
// of its commands with all that is below it.
func ManPages(root *cli.Command, environment []Variable, version string) map[string]string {
	top := node{root.Name, root}
	pages := map[string]string{}
	index := newManPage(top, root.Name+" "+version)
	index.macro("SH", "COMMANDS")
	for _, command := range top.children() {
		index.entry(manName(command)+"(1)", command.Usage)
		page := newManPage(command, root.Name+" "+version)
		if command.Action != nil {
			page.macro("SH", "OPTIONS")
			page.flags(command)
		}
		for _, child := range command.children() {
			for _, n := range child.runnable() {
				page.macro("SH", n.synopsis())
				page.line(n.Usage)
				if n.Description != command.Description {
					page.text(n.Description)
				}
				page.flags(n)
			}
		}
		page.macro("SH", "SEE ALSO")
		page.macro("BR", root.Name, "(1)")
		pages[manName(command)+".1"] = page.String()
	}
	index.macro("SH", "ENVIRONMENT")
	for _, v := range environment {
		index.entry(v.Name, v.Meaning)
	}
	pages[root.Name+".1"] = index.String()
	return pages
}

func manName(n node) string { return strings.ReplaceAll(n.name, " ", "-") }

type manPage struct{ strings.Builder }

func newManPage(n node, source string) *manPage {
	page := &manPage{}
	page.macro("TH", strings.ToUpper(manName(n)), "1", "", source)
	page.WriteString(".nh\n.ad l\n")
	page.macro("SH", "NAME")
	page.line(manName(n) + " - " + n.Usage)
	page.macro("SH", "SYNOPSIS")
	page.line(n.synopsis())
	page.macro("SH", "DESCRIPTION")
	page.text(n.Description)
	return page
}

func (p *manPage) macro(name string, arguments ...string) {
	p.WriteString("." + name)
	for _, argument := range arguments {
		fmt.Fprintf(p, ` "%s"`, escapeRoff(argument))
	}
	p.WriteString("\n")
}

func (p *manPage) line(text string) {
	if strings.HasPrefix(text, ".") {
		p.WriteString(`\&`)
	}
	p.WriteString(escapeRoff(text) + "\n")
}

// text fills prose, and keeps the lines of a paragraph that has indented ones.
func (p *manPage) text(description string) {
	for paragraph := range strings.SplitSeq(strings.TrimRight(description, "\n"), "\n\n") {
		p.macro("PP")
		if strings.Contains("\n"+paragraph, "\n ") {
			p.macro("nf")
		}
		for line := range strings.SplitSeq(paragraph, "\n") {
			p.line(line)
		}
		p.macro("fi")
	}
}

func (p *manPage) entry(term, meaning string) {
	p.macro("TP")
	p.macro("B", term)
	p.line(meaning)
}

func (p *manPage) flags(n node) {
	for _, flag := range n.flags() {
		p.entry(describeFlag(flag))
	}
}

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

// Candidate is a word that a shell may offer.
type Candidate struct{ Word, Meaning string }

// listedChoices finds the end of a usage such as that of a [ChoiceFlag].
var listedChoices = regexp.MustCompile(`: ([a-z0-9-]+(?:, [a-z0-9-]+)+)$`)

// Complete returns the commands, flags or choices that the last of words may
// become. With none, the shell offers files.
func Complete(root *cli.Command, words []string) []Candidate {
	if len(words) == 0 {
		words = []string{""}
	}
	before, typed := words[:len(words)-1], words[len(words)-1]
	n := node{Command: root}
	var awaitsValue cli.DocGenerationFlag
	for _, word := range before {
		switch {
		case word == "--":
			return nil
		case word == "=": // Bash makes three words of --kind=salt.
		case awaitsValue != nil:
			awaitsValue = nil
		case strings.HasPrefix(word, "-"):
			if flag, ok := findFlag(n.Command, strings.TrimLeft(word, "-")).(cli.DocGenerationFlag); ok && flag.TakesValue() {
				awaitsValue = flag
			}
		case n.Command.Command(word) != nil:
			n.Command = n.Command.Command(word)
		}
	}
	return slices.DeleteFunc(n.candidates(awaitsValue, typed), func(c Candidate) bool { return !strings.HasPrefix(c.Word, typed) })
}

func (n node) candidates(awaitsValue cli.DocGenerationFlag, typed string) (all []Candidate) {
	switch {
	case awaitsValue != nil:
		if match := listedChoices.FindStringSubmatch(awaitsValue.GetUsage()); match != nil {
			for choice := range strings.SplitSeq(match[1], ", ") {
				all = append(all, Candidate{Word: choice})
			}
		}
	case strings.HasPrefix(typed, "-"):
		for _, flag := range n.flags() {
			_, meaning := describeFlag(flag)
			all = append(all, Candidate{"--" + flag.Names()[0], meaning})
		}
		all = append(all, Candidate{"--help", "explain this command"})
	default:
		for _, child := range n.children() {
			all = append(all, Candidate{child.Name, child.Usage})
		}
	}
	return all
}
