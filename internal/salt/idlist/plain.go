package idlist

import (
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

// plainIDs indexes the lines that are just an id. Salt reads those as regular expressions too,
// so a dot in one stands for any character. An id is therefore looked up once for each way in
// which the lines of its length place their dots, which in a fleet's names are few.
type plainIDs struct {
	// numbers has the first line of each text.
	numbers map[string]int
	// shapes holds, by length in characters, the lines with all but their dots blanked.
	shapes map[int]map[string]bool
}

func isPlain(line string) bool {
	undotted := strings.ReplaceAll(line, ".", "")
	return utf8.ValidString(line) && regexp.QuoteMeta(undotted) == undotted
}

func (p plainIDs) add(line textfile.Line) {
	if _, repeated := p.numbers[line.Text]; repeated {
		return
	}
	p.numbers[line.Text] = line.Number
	shape := strings.Map(func(r rune) rune {
		if r == '.' {
			return r
		}
		return ' '
	}, line.Text)
	if p.shapes[len(shape)] == nil {
		p.shapes[len(shape)] = map[string]bool{}
	}
	p.shapes[len(shape)][shape] = true
}

func (p plainIDs) match(id string) (first textfile.Line, found bool) {
	// Not even a dot matches a line break.
	if strings.Contains(id, "\n") {
		return first, false
	}
	for shape := range p.shapes[utf8.RuneCountInString(id)] {
		dotted := []rune(id)
		for i := range dotted {
			if shape[i] == '.' {
				dotted[i] = '.'
			}
		}
		text := string(dotted)
		if number, listed := p.numbers[text]; listed && (!found || number < first.Number) {
			first, found = textfile.Line{Number: number, Text: text}, true
		}
	}
	return first, found
}
