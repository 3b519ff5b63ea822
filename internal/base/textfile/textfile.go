// Package textfile reads small text files that people write by hand, on any
// system and with any editor or shell. It is the one place where bytes become text.
package textfile

import (
	"bytes"
	"io"
	"strings"
	"unicode"
	"unicode/utf8"

	encoding "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const fixEncoding = "save the file as UTF-8"

var errMixed = errkind.WithFix("write that line again, and "+fixEncoding, "mixes UTF-16 with other text, as adding to a file with >> can")

// Decode drops the byte order mark that from begins with, and decodes UTF-16 if
// the mark says so, which is what ">" writes in Windows PowerShell. Other bytes pass unchanged.
func Decode(from io.Reader) io.Reader {
	return transform.NewReader(from, encoding.BOMOverride(transform.Nop))
}

// lineEnds also drops a byte order mark that begins a line, where joining two files leaves one.
var lineEnds = strings.NewReplacer("\r\n\ufeff", "\n", "\n\ufeff", "\n", "\r\ufeff", "\n", "\r\n", "\n", "\r", "\n")

// Normalize returns a copy of data that is decoded and has LF line endings.
func Normalize(data []byte) []byte {
	text, _ := io.ReadAll(Decode(bytes.NewReader(data))) // The decoder replaces what is malformed, and never fails.
	return []byte(lineEnds.Replace(string(text)))
}

// Read returns the normalised content of path. It refuses a file of two encodings,
// since a parser that skips what it does not know would silently lose a part.
func Read(path string, limit int64) ([]byte, error) {
	data, err := ReadBytes(path, limit)
	if err != nil {
		return nil, err
	}
	return Text(path, data)
}

// Text is the second half of Read, for a caller that had to look at the bytes first.
func Text(path string, data []byte) ([]byte, error) { return checked(path, data, checkUnmixed) }

// ReadUTF8 is Read for a format, such as YAML, that allows nothing but Unicode even in its comments.
func ReadUTF8(path string, limit int64) ([]byte, error) {
	data, err := ReadBytes(path, limit)
	if err != nil {
		return nil, err
	}
	return checked(path, data, checkUTF8)
}

func checked(path string, data []byte, check func(line string) error) ([]byte, error) {
	// A DOS program ends a file with Ctrl-Z, and a careless C program with NUL.
	text, number := bytes.TrimRight(Normalize(data), "\x00\x1a"), 0
	for line := range strings.Lines(string(text)) {
		number++
		if err := check(line); err != nil {
			return nil, lineError(path, number, err)
		}
	}
	return text, nil
}

func lineError(path string, number int, err error) error {
	cause, fix := errkind.CauseAndFix(err)
	return errkind.WithFix(fix, "%s line %d %s", path, number, cause)
}

// checkUnmixed finds UTF-16 within other text by its NULs. A line of ASCII within
// UTF-16 is decoded in pairs of bytes, which gives ideographs and, for the pair
// that ends in LF, one letter of Gurmukhi.
func checkUnmixed(line string) error {
	var previous rune
	for _, char := range line {
		gurmukhi := char>>8 == '\n' && char&0xff < utf8.RuneSelf
		if char == 0 || gurmukhi && (previous > '\u2100' || line == string(char)) {
			return errMixed
		}
		previous = char
	}
	return nil
}

func checkUTF8(line string) error {
	if err := checkUnmixed(line); err != nil {
		return err
	}
	if strings.ContainsRune(line, utf8.RuneError) {
		return errkind.WithFix(fixEncoding, "is not UTF-8")
	}
	return checkCharacters(line, func(char rune) bool { return !unicode.IsControl(char) })
}

func checkCharacters(line string, allowed func(rune) bool) error {
	for _, char := range line {
		if !allowed(char) && char != '\t' && char != '\n' {
			return errkind.WithFix("type it again", "holds the invisible character %U", char)
		}
	}
	return nil
}

// checkVisible refuses text that is not what it looks like in an editor.
func checkVisible(line string) error {
	if err := checkUTF8(line); err != nil {
		return err
	}
	return checkCharacters(line, unicode.IsPrint)
}

// Line is one entry of a list file.
type Line struct {
	Number int // as an editor counts, from 1
	Text   string
}

// Check says what is wrong with the way in which this line of path was saved, if anything.
func (l Line) Check(path string) error {
	if err := checkVisible(l.Text); err != nil {
		return lineError(path, l.Number, err)
	}
	return nil
}

// Trim drops the white space around a line, and what joining files leaves there.
func Trim(line string) string {
	return strings.TrimFunc(line, func(char rune) bool { return unicode.IsSpace(char) || char == '\ufeff' || char == '\x1a' })
}

// Lines normalises data and returns its lines, trimmed, leaving out those that
// are blank or begin with "#". A comment in mixed encodings stays, as it may have swallowed an entry.
func Lines(data []byte) []Line {
	var lines []Line
	for i, text := range strings.Split(string(Normalize(data)), "\n") {
		if text = Trim(text); text != "" && (text[0] != '#' || checkUnmixed(text) != nil) {
			lines = append(lines, Line{Number: i + 1, Text: text})
		}
	}
	return lines
}
