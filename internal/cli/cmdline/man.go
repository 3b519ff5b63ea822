package cmdline

import (
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"
)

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
