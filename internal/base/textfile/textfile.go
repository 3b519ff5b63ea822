package textfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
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
	// Nearly all text is plain ASCII already, and a decoder's buffers cost ten times what a request is long.
	if !slices.ContainsFunc(data, func(b byte) bool { return b == '\r' || b >= utf8.RuneSelf }) {
		return append([]byte{}, data...)
	}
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

const maxSecretSize = 4096

// ReadSecret returns the one line of a file that is not blank. The white space
// around it is no part of the secret, but is left on for [Spellings]; a secret
// that is being set goes through [NewSecret].
func ReadSecret(path string) (string, error) {
	data, err := ReadBytes(path, maxSecretSize)
	if err != nil {
		return "", err
	}
	return onlyLine(path, data)
}

// ReadSecretFrom is ReadSecret for a stream, which errors call name.
func ReadSecretFrom(from io.Reader, name string) (string, error) {
	data, err := readAll(from, name, maxSecretSize)
	if err != nil {
		return "", err
	}
	return onlyLine(name, data)
}

func onlyLine(name string, data []byte) (string, error) {
	text := string(Normalize(data))
	lines := slices.DeleteFunc(strings.Split(text, "\n"), func(line string) bool { return Trim(line) == "" })
	switch {
	case len(lines) == 1:
		return lines[0], nil
	case strings.Contains(text, "\x00"):
		return "", errkind.WithFix(fixEncoding, "%q is binary, or UTF-16 without a byte order mark", name)
	}
	return "", errkind.WithFix("put the secret alone on one line", "%q has %d lines of text", name, len(lines))
}

// NewSecret returns a secret without the white space around it. It refuses one
// that its owner could not type again.
func NewSecret(given string) (string, error) {
	secret := Trim(given)
	if secret == "" {
		return "", errors.New("the secret is blank")
	}
	if err := checkVisible(secret); err != nil {
		return "", fmt.Errorf("the secret %w", err)
	}
	return secret, nil
}

// Spellings returns what to try for a secret that was set before: first as it
// was given, because OpenSSL and other programs count the spaces around a secret,
// and then without those, if it has any.
func Spellings(given string) []string {
	if secret := Trim(given); secret != given && secret != "" {
		return []string{given, secret}
	}
	return []string{given}
}

// TrySecret calls use with each of the [Spellings] until one succeeds, and returns the last result.
func TrySecret[T any](given string, use func(secret string) (T, error)) (result T, err error) {
	for _, secret := range Spellings(given) {
		if result, err = use(secret); err == nil {
			break
		}
	}
	return result, err
}

var decoration = strings.NewReplacer("(sha256)", "", "sha256", "", "fingerprint=", "", ":", "")

// BareDigest returns a fingerprint in lower case, without spaces, colons, or the label
// that Puppet or OpenSSL puts first.
func BareDigest(fingerprint string) string {
	return decoration.Replace(strings.ToLower(strings.Join(strings.Fields(fingerprint), "")))
}

// Resolve returns the file that a config file in dir means by path. An empty path stays empty.
func Resolve(dir, path string) string {
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(dir, path)
}
