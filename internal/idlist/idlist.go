// Package idlist reads Salt's autosign_file and autoreject_file: a minion id,
// a glob or a regular expression on each line, matched against the whole id.
package idlist

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"regexp"
	"regexp/syntax"
	"runtime"
	"strings"
	"sync"

	"github.com/fleetpki/fleetpki/internal/errkind"
	"github.com/fleetpki/fleetpki/internal/glob"
	"github.com/fleetpki/fleetpki/internal/textfile"
)

const maxFileSize = 4 << 20

// File is a list on disk, which may change at any time. It is safe for concurrent use.
type File struct {
	Path string

	mu     sync.Mutex
	text   []byte
	parsed List
}

// List is a file as it stood at one moment.
type List struct {
	entries []entry
	// Problem is set if the file, or a line of it, could not be used.
	Problem error
}

type entry struct {
	textfile.Line
	regexp *regexp.Regexp // nil for a line that is only a glob
}

// Load returns the list as it stands. It is empty if there is no Path.
func (f *File) Load() List {
	if f.Path == "" {
		return List{}
	}
	text, err := read(f.Path)
	if err != nil {
		return List{Problem: err}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if !bytes.Equal(text, f.text) {
		f.text, f.parsed = text, parse(f.Path, text)
	}
	return f.parsed
}

func read(path string) ([]byte, error) {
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
	return textfile.Read(path, maxFileSize)
}

func parse(path string, text []byte) List {
	var list List
	for _, line := range textfile.Lines(text) {
		expression := inRE2(line.Text)
		// Compiled alone first, so that a stray ")" cannot escape the anchors.
		_, err := syntax.Parse(expression, syntax.Perl)
		e := entry{Line: line}
		if err == nil {
			e.regexp, err = regexp.Compile(`\A(?:` + expression + `)\z`)
		}
		if needsPython(err) && list.Problem == nil {
			list.Problem = errkind.WithFix("rewrite it in RE2 syntax", "%s line %d, %.100q, needs look-around or a back-reference", path, line.Number, line.Text)
		}
		list.entries = append(list.entries, e)
	}
	return list
}

// escapeOrOpenRepeat takes in every escape, so that an escaped brace is passed over.
var escapeOrOpenRepeat = regexp.MustCompile(`\\.|\{,\d*\}`)

// inRE2 respells Python's {,n}, which RE2 would take for plain text, and its \Z.
func inRE2(expression string) string {
	return escapeOrOpenRepeat.ReplaceAllStringFunc(expression, func(token string) string {
		if token == `\Z` {
			return `\z`
		}
		return strings.Replace(token, "{,", "{0,", 1)
	})
}

// needsPython tells an expression that Salt would read from a glob such as "*.example.com", which is none.
func needsPython(err error) bool {
	failure, ok := errors.AsType[*syntax.Error](err)
	return ok && (failure.Code == syntax.ErrInvalidPerlOp || failure.Code == syntax.ErrInvalidEscape || failure.Code == syntax.ErrInvalidNamedCapture)
}

// Match returns the first line that matches id.
func (l List) Match(id string) (textfile.Line, bool) {
	for _, e := range l.entries {
		if e.Text == id || glob.Match(e.Text, id) || e.regexp != nil && e.regexp.MatchString(id) {
			return e.Line, true
		}
	}
	return textfile.Line{}, false
}
