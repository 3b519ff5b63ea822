package idlist

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"regexp/syntax"
	"runtime"
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const maxFileSize = 4 << 20

// File is a list on disk, which may change at any time. It is safe for concurrent use.
type File struct {
	Path string

	cache textfile.Cache[List]
}

// List is a file as it stood at one moment.
type List struct {
	plain plainIDs
	// entries are the other lines, in order.
	entries []entry
	// Problem is set if the file, or a line of it, could not be used.
	Problem error
}

type entry struct {
	textfile.Line
	// regexp gives nil for a line that is only a glob. A compiled expression takes kilobytes,
	// so it is made only when an id starts with prefix, as all that it matches do.
	regexp func() *regexp.Regexp
	prefix string
}

// Load returns the list as it stands. It is empty if there is no Path.
func (f *File) Load() List {
	if f.Path == "" {
		return List{}
	}
	info, err := examine(f.Path)
	if err != nil {
		return List{Problem: err}
	}
	list, err := f.cache.Load(f.Path, info, maxFileSize, func(text []byte) List { return parse(f.Path, text) })
	if err != nil {
		return List{Problem: err}
	}
	return list
}

func examine(path string) (fs.FileInfo, error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, errkind.WithFix("create it, or correct the path", "%s does not exist", path)
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, errkind.WithFix("correct the path", "%s is not a file", path)
	case info.Mode()&0o022 != 0 && runtime.GOOS != "windows":
		return nil, errkind.WithFix("run `chmod go-w` on it", "others may write to %s", path)
	}
	return info, nil
}

func parse(path string, text []byte) List {
	list := List{plain: plainIDs{numbers: map[string]int{}, shapes: map[int]map[string]bool{}}}
	for _, line := range textfile.Lines(text) {
		var notRegexp error
		if isPlain(line.Text) {
			list.plain.add(line)
		} else {
			var e entry
			e, notRegexp = newEntry(line)
			list.entries = append(list.entries, e)
		}
		if list.Problem == nil {
			list.Problem = cmp.Or(line.Check(path), checkSyntax(path, line, notRegexp))
		}
	}
	return list
}

var (
	// literal matches the parts of a line in which any character is surely meant: an escape, a class or a repeat.
	literal = regexp.MustCompile(`\\?\{\d*,\d*\}|\\.|\[[^\]]+\]`)
	// punctuation is what comments, quotes and several ids on a line bring with them.
	punctuation = regexp.MustCompile(`[\s#,;"'\p{Pi}\p{Pf}]`)
)

// checkSyntax finds a line that does not match what its author meant. Salt passes over
// such a line in silence, which in a list of ids to reject lets those ids in.
func checkSyntax(path string, line textfile.Line, notRegexp error) error {
	fault := func(cause, fix string) error {
		return errkind.WithFix(fix, "%s line %d, %.100q, %s", path, line.Number, line.Text, cause)
	}
	bare := literal.ReplaceAllString(line.Text, "")
	switch stray := punctuation.FindString(bare); {
	case needsPython(notRegexp):
		return fault("needs look-around or a back-reference", "rewrite it in RE2 syntax")
	case stray != "":
		return fault(fmt.Sprintf("would match only an id with %q in it", stray),
			"give each id and each comment a line of its own, without quotes, or write ["+stray+"] if the id has that character")
	case notRegexp != nil && strings.ContainsAny(bare, `()[{|+^$\`):
		return fault("is neither a glob nor a regular expression", "close its brackets, and in a regular expression write .* for *")
	}
	return nil
}

// newEntry also returns why the line is no regular expression, if it is none.
func newEntry(line textfile.Line) (entry, error) {
	expression := inRE2(line.Text)
	// Parsed alone first, so that a stray ")" cannot escape the anchors.
	tree, err := syntax.Parse(expression, syntax.Perl)
	if err != nil {
		return entry{Line: line, regexp: func() *regexp.Regexp { return nil }}, err
	}
	e := entry{Line: line, regexp: sync.OnceValue(func() *regexp.Regexp {
		compiled, _ := regexp.Compile(`\A(?:` + expression + `)\z`) // An open \Q fails, which Python refuses too.
		return compiled
	})}
	if tree.Op == syntax.OpConcat {
		tree = tree.Sub[0]
	}
	if tree.Op == syntax.OpLiteral && tree.Flags&syntax.FoldCase == 0 {
		e.prefix = string(tree.Rune)
	}
	return e, nil
}

func (e entry) matches(id string) bool {
	return e.Text == id || strings.HasPrefix(id, glob.Prefix(e.Text)) && glob.Match(e.Text, id) ||
		strings.HasPrefix(id, e.prefix) && e.regexp() != nil && e.regexp().MatchString(id)
}

// escapeOrOpenRepeat takes in every escape, so that an escaped brace is passed over.
var escapeOrOpenRepeat = regexp.MustCompile(`\\.|\{,\d*\}`)

// inRE2 respells Python's {,n}, which RE2 would take for plain text, and its \Z.
func inRE2(expression string) string {
	return escapeOrOpenRepeat.ReplaceAllStringFunc(expression, func(found string) string {
		if found == `\Z` {
			return `\z`
		}
		return strings.Replace(found, "{,", "{0,", 1)
	})
}

// needsPython tells an expression that Salt would read from a glob such as "*.example.com", which is none.
func needsPython(err error) bool {
	failure, ok := errors.AsType[*syntax.Error](err)
	return ok && (failure.Code == syntax.ErrInvalidPerlOp || failure.Code == syntax.ErrInvalidEscape || failure.Code == syntax.ErrInvalidNamedCapture)
}

// Match returns the first line that matches id.
func (l List) Match(id string) (textfile.Line, bool) {
	plain, found := l.plain.match(id)
	for _, e := range l.entries {
		if found && e.Number > plain.Number {
			break
		}
		if e.matches(id) {
			return e.Line, true
		}
	}
	return plain, found
}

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
