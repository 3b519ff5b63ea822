package display

import (
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/width"
)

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
