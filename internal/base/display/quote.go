// Package display prepares text for a terminal. Minion ids, extensions and
// addresses come from strangers, who could otherwise move the cursor, reorder a
// line or forge one, and so have an operator approve the wrong host.
package display

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// hidden reports whether r could act on a terminal, or pass unseen.
func hidden(r rune) bool {
	if r < utf8.RuneSelf {
		return !unicode.IsPrint(r)
	}
	return r == utf8.RuneError || !unicode.IsPrint(r) ||
		unicode.In(r, unicode.Other_Default_Ignorable_Code_Point, unicode.Variation_Selector)
}

// replaceHidden rewrites each hidden character, and each byte that is not UTF-8.
func replaceHidden(text string, escape func(char string) string) string {
	if !strings.ContainsFunc(text, hidden) {
		return text
	}
	var out strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		if hidden(r) {
			out.WriteString(escape(text[:size]))
		} else {
			out.WriteString(text[:size])
		}
		text = text[size:]
	}
	return out.String()
}

// Text returns prose as one line, with hidden characters written as Go escapes.
func Text(text string) string {
	return replaceHidden(text, func(char string) string { return strings.Trim(strconv.QuoteToASCII(char), `"`) })
}

// Name returns name as it is if it reads as one plain word, and otherwise in
// double quotes with escapes, so that no name can pass for two columns.
func Name(name string) string {
	if name != "" && !strings.ContainsAny(name, ` "\`) && !strings.ContainsFunc(name, hidden) {
		return name
	}
	return Text(strconv.Quote(name))
}

// Foreign reports whether a name has characters outside ASCII, by which it could pass for another.
func Foreign(name string) bool {
	return strings.ContainsFunc(name, func(r rune) bool { return r > unicode.MaxASCII })
}

// Names returns the names, each as [Name] does, with commas between.
func Names(names []string) string { return join(names, Name, ", ") }

// Shell returns a command line that a shell splits into exactly these words.
// A word with hidden characters needs the $'...' of bash, zsh or POSIX 2024.
func Shell(words ...string) string { return join(words, shellWord, " ") }

func join(words []string, quote func(string) string, separator string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		quoted[i] = quote(word)
	}
	return strings.Join(quoted, separator)
}

func shellWord(word string) string {
	special := func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("_-.:/@+,", r)
	}
	switch {
	case strings.ContainsFunc(word, hidden):
		word = strings.NewReplacer(`\`, `\\`, `'`, `\'`).Replace(word)
		return "$'" + replaceHidden(word, octal) + "'"
	case word == "" || strings.ContainsFunc(word, special):
		return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
	default:
		return word
	}
}

// octal is used because shells disagree on where a \x escape ends.
func octal(char string) string {
	var out []byte
	for _, b := range []byte(char) {
		out = fmt.Appendf(out, `\%03o`, b)
	}
	return string(out)
}

// JSON returns the same JSON value with hidden characters as \u escapes. Go's
// encoders let DEL, the C1 controls and bidirectional overrides through.
func JSON(encoded []byte) []byte {
	return []byte(replaceHidden(string(encoded), func(char string) string {
		// Inside a string these are escaped already, so this one is layout.
		if char[0] < ' ' {
			return char
		}
		var out []byte
		for _, unit := range utf16.Encode([]rune(char)) {
			out = fmt.Appendf(out, `\u%04x`, unit)
		}
		return string(out)
	}))
}
