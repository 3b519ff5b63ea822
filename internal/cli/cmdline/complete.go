package cmdline

import (
	"regexp"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
)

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
