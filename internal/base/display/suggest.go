package display

import (
	"cmp"
	"strings"
)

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
