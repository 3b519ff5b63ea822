package glob

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

const special = "*?["

// IsPattern reports whether text could match anything but itself.
func IsPattern(text string) bool { return strings.ContainsAny(text, special) }

var (
	escaper   = strings.NewReplacer("*", "[*]", "?", "[?]", "[", "[[]")
	unescaper = strings.NewReplacer("[*]", "*", "[?]", "?", "[[]", "[")
)

// Escape returns the pattern that matches name and nothing else.
func Escape(name string) string { return escaper.Replace(name) }

// Unescape returns the name from which [Escape] makes pattern, if there is one.
func Unescape(pattern string) (name string, ok bool) {
	name = unescaper.Replace(pattern)
	return name, Escape(name) == pattern
}

// Prefix returns the text that every match of pattern starts with.
func Prefix(pattern string) string {
	if i := strings.IndexAny(pattern, special); i >= 0 {
		return pattern[:i]
	}
	return pattern
}

// MatchAny reports whether name matches one of the patterns.
func MatchAny(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool { return Match(pattern, name) })
}

// Match reports whether name matches pattern, which may hold *, ?, [a-c] and
// [!a]. An unclosed [ is an ordinary character, so no pattern is malformed.
func Match(pattern, name string) bool {
	p, n := []rune(pattern), []rune(name)
	// Only the latest star is ever retried, which keeps the cost quadratic at worst.
	var afterStar, retry []rune
	starred := false
	for len(n) > 0 {
		if len(p) > 0 && p[0] == '*' {
			p, afterStar, retry, starred = p[1:], p[1:], n, true
			continue
		}
		if width, ok := matchOne(p, n[0]); ok {
			p, n = p[width:], n[1:]
			continue
		}
		if !starred {
			return false
		}
		retry = retry[1:]
		p, n = afterStar, retry
	}
	return !slices.ContainsFunc(p, func(r rune) bool { return r != '*' })
}

// matchOne tries the first element of p on r, and returns that element's length.
func matchOne(p []rune, r rune) (width int, ok bool) {
	if len(p) == 0 {
		return 0, false
	}
	if p[0] == '[' {
		first, negated := 1, len(p) > 1 && p[1] == '!'
		if negated {
			first++
		}
		// A ] right after the opening is a member, not the end.
		for end := first + 1; end < len(p); end++ {
			if p[end] == ']' {
				return end + 1, inSet(p[first:end], r) != negated
			}
		}
	}
	return 1, p[0] == '?' || p[0] == r
}

func inSet(set []rune, r rune) bool {
	for len(set) > 0 {
		low, high, width := firstRange(set)
		if low <= r && r <= high {
			return true
		}
		set = set[width:]
	}
	return false
}

// Expression returns a regular expression, without anchors or groups, that matches what pattern does. It needs the flag s.
func Expression(pattern string) string {
	var text strings.Builder
	for p := []rune(pattern); len(p) > 0; {
		width, _ := matchOne(p, 0)
		switch {
		case width > 1:
			text.WriteString(setExpression(p[1 : width-1]))
		case p[0] == '*':
			text.WriteString(".*")
		case p[0] == '?':
			text.WriteString(".")
		default:
			text.WriteString(regexp.QuoteMeta(string(p[0])))
		}
		p = p[width:]
	}
	return text.String()
}

func setExpression(set []rune) string {
	// No text has a surrogate, which keeps a set of nothing but backward ranges well formed.
	text := `[\x{D800}`
	if set[0] == '!' {
		text, set = `[^\x{D800}`, set[1:]
	}
	for len(set) > 0 {
		low, high, width := firstRange(set)
		if set = set[width:]; low <= high {
			text += fmt.Sprintf(`\x{%x}-\x{%x}`, low, high)
		}
	}
	return text + "]"
}

func firstRange(set []rune) (low, high rune, width int) {
	if len(set) >= 3 && set[1] == '-' {
		return set[0], set[2], 3
	}
	return set[0], set[0], 1
}

// Matcher is MatchAny for trying on many names. It is quickest for patterns whose only wildcard is the star.
func Matcher(patterns ...string) func(name string) bool {
	var starred [][]string
	var others []string
	for _, pattern := range patterns {
		if parts := strings.Split(pattern, "*"); len(parts) > 1 && !strings.ContainsAny(pattern, "?[") {
			starred = append(starred, parts)
		} else {
			others = append(others, pattern)
		}
	}
	return func(name string) bool {
		for _, parts := range starred {
			if hasParts(name, parts) {
				return true
			}
		}
		for _, pattern := range others {
			if strings.HasPrefix(name, Prefix(pattern)) && Match(pattern, name) {
				return true
			}
		}
		return false
	}
}

// hasParts reports whether name starts with the first part, ends with the last, and has the others in between, in order.
func hasParts(name string, parts []string) bool {
	rest, ok := strings.CutPrefix(name, parts[0])
	for i := 1; ok && i < len(parts)-1; i++ {
		_, rest, ok = strings.Cut(rest, parts[i])
	}
	return ok && strings.HasSuffix(rest, parts[len(parts)-1])
}

// Searcher matches names, which must be in lower case, with what somebody typed into a search box in any
// case. That is a pattern for the whole name, or else any part of it.
func Searcher(search string) func(lowerName string) bool {
	if search = strings.ToLower(search); !IsPattern(search) {
		return func(name string) bool { return strings.Contains(name, search) }
	}
	matches := Matcher(search)
	return func(name string) bool { return name == search || matches(name) }
}
