package display

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"golang.org/x/text/width"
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

// Uncounted is the total of names that are known only to be more than those at hand.
const Uncounted = -1

// Few returns the first limit of the names, each as [Name] does, and then an item that counts the rest.
// total is how many there are, of which names may hold only the first.
func Few(names []string, limit, total int) (items []string) {
	for _, name := range names[:min(len(names), limit)] {
		items = append(items, Name(name))
	}
	if total == Uncounted {
		items = append(items, "and more")
	} else if more := total - len(items); more > 0 {
		items = append(items, fmt.Sprintf("and %d more", more))
	}
	return items
}

// Shell returns a command line that a shell splits into exactly these words.
// A word with hidden characters needs the $'...' of bash, zsh or POSIX 2024.
func Shell(words ...string) string { return join(words, shellWord, " ") }

// EndingIn returns the words of a command, and then a name, after "--" if that would pass for a flag.
func EndingIn(name string, words ...string) []string {
	if strings.HasPrefix(name, "-") {
		return slices.Concat(words, []string{"--", name})
	}
	return append(slices.Clip(words), name)
}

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

// Word turns an enum value such as ACTION_TOKEN_CREATED into "token_created".
// The unspecified value is empty, and one from a newer authority is its number.
func Word(value fmt.Stringer) string {
	_, name, known := strings.Cut(value.String(), "_")
	switch {
	case !known:
		return value.String()
	case name == "UNSPECIFIED":
		return ""
	default:
		return strings.ToLower(name)
	}
}

// maxPadding keeps one 255-byte minion id from widening every row.
const maxPadding = 110

// Table aligns rows by the cells that they take on a terminal, where
// text/tabwriter counts characters. The zero value is an empty table.
type Table struct {
	// Indent starts each line.
	Indent string
	rows   [][]string
}

// Row adds a row, escaping each cell as [Text] does.
func (t *Table) Row(cells ...string) {
	row := make([]string, len(cells))
	for i, cell := range cells {
		row[i] = Text(cell)
	}
	t.rows = append(t.rows, row)
}

// String returns the rows, each ending in a newline.
func (t *Table) String() string {
	var widths []int
	for _, row := range t.rows {
		widths = append(widths, slices.Repeat([]int{0}, max(0, len(row)-len(widths)))...)
		for i, cell := range row {
			if w := cellsOf(cell); w <= maxPadding {
				widths[i] = max(widths[i], w)
			}
		}
	}
	var out strings.Builder
	for _, row := range t.rows {
		var line strings.Builder
		for i, cell := range row {
			line.WriteString(cell + strings.Repeat(" ", max(0, widths[i]-cellsOf(cell))+2))
		}
		out.WriteString(strings.TrimRight(t.Indent+line.String(), " ") + "\n")
	}
	return out.String()
}

func cellsOf(text string) int {
	cells := 0
	for _, r := range text {
		switch {
		case r < utf8.RuneSelf:
			cells++
		case unicode.In(r, unicode.Mn, unicode.Me):
		case slices.Contains([]width.Kind{width.EastAsianWide, width.EastAsianFullwidth}, width.LookupRune(r).Kind()):
			cells += 2
		default:
			cells++
		}
	}
	return cells
}

// DidYouMean returns a clause that offers the known word nearest to typed, or
// nothing if none is near: a wild guess would mislead.
func DidYouMean(typed, prefix string, known []string) string {
	typed = strings.ToLower(typed)
	limit := max(1, len(typed)/3)
	best, nearest := "", limit+1
	for _, word := range known {
		d := distance(typed, word)
		if len(typed) >= 3 && (strings.Contains(word, typed) || strings.HasPrefix(typed, word)) {
			d = min(d, limit)
		}
		if d < nearest {
			best, nearest = word, d
		}
	}
	if best == "" {
		return ""
	}
	return "; did you mean " + prefix + best + "?"
}

// distance counts the insertions, deletions, substitutions and swaps of
// neighbours that turn a into b.
func distance(a, b string) int {
	d := make([][]int, len(a)+1)
	for i := range d {
		d[i] = make([]int, len(b)+1)
		for j := range d[i] {
			switch {
			case i == 0 || j == 0:
				d[i][j] = i + j
			case a[i-1] == b[j-1]:
				d[i][j] = d[i-1][j-1]
			default:
				d[i][j] = 1 + min(d[i-1][j], d[i][j-1], d[i-1][j-1])
				if i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1] {
					d[i][j] = min(d[i][j], 1+d[i-2][j-2])
				}
			}
		}
	}
	return d[len(a)][len(b)]
}

// KeyHint returns a clause to follow "unknown key": the nearest known key, or else all of them.
func KeyHint(typed string, known []string) string {
	return cmp.Or(DidYouMean(typed, "", known), "; the keys are "+strings.Join(known, ", "))
}
