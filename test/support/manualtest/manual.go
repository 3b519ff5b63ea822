// Package manualtest reads the README and the guides, so that tests can run and
// check what they say.
package manualtest

import (
	"fmt"
	"os"
	"regexp"
	"strings"
)

var (
	fenced    = regexp.MustCompile("(?ms)^ *```(\\w*)\n(.*?)^ *```$")
	continued = regexp.MustCompile(`\\\n\s*`)
)

// Page is a Markdown file.
type Page struct {
	// Prose is all that stands outside the fenced blocks.
	Prose  string
	Blocks []Block
}

// Block is a fenced block. Commands have the language sh if they need nothing but
// fleetpki and the usual tools, and shell if they need other programs or machines.
type Block struct {
	Language string
	// Text is the block as it is written.
	Text string
	// Lines are trimmed, and joined where they were continued.
	Lines []string
}

// Read reads the page at path.
func Read(path string) (Page, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return Page{}, err
	}
	text := strings.ReplaceAll(string(data), "\r\n", "\n")
	page := Page{Prose: fenced.ReplaceAllString(text, "")}
	for _, match := range fenced.FindAllStringSubmatch(text, -1) {
		block := Block{Language: match[1], Text: match[2]}
		for line := range strings.Lines(continued.ReplaceAllString(match[2], "")) {
			if line = strings.TrimSpace(line); line != "" {
				block.Lines = append(block.Lines, line)
			}
		}
		page.Blocks = append(page.Blocks, block)
	}
	return page, nil
}

// Script returns the first block of commands of the page at path that holds text.
func Script(path, text string) (string, error) {
	page, err := Read(path)
	if err != nil {
		return "", err
	}
	for _, block := range page.Blocks {
		if script := strings.Join(block.Lines, "\n"); (block.Language == "sh" || block.Language == "shell") && strings.Contains(script, text) {
			return script, nil
		}
	}
	return "", fmt.Errorf("no block of commands in %s holds %q; change the test along with the page", path, text)
}
