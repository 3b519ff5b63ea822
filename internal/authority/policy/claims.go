package policy

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/fleetpki/fleetpki/internal/authority/identity"
	"github.com/fleetpki/fleetpki/internal/base/glob"
)

// condition is what a JWT must be and say. With no identity, it holds for anyone.
type condition struct {
	identity string
	claims   []claim
	// captures are the names that the claims give a value.
	captures []string
}

// claim holds if the JWT's value at path, or one item of it if that is a list, matches one of the patterns.
type claim struct {
	path     []string
	patterns []pattern
}

// captures are the values of ${x}, by name. None has a character that is special in a glob.
type captures map[string]string

func (c captures) fill(text string) string {
	if !strings.Contains(text, "${") {
		return text
	}
	return captureName.ReplaceAllStringFunc(text, func(use string) string { return c[use[2:len(use)-1]] })
}

func (c captures) fillAll(texts []string) (filled []string) {
	for _, text := range texts {
		filled = append(filled, c.fill(text))
	}
	return filled
}

// maxWays bounds the combinations that lists in several claims can give.
const maxWays = 4096

// match offers then each way in which the claims hold, until it takes one. A list can give several,
// as when a user is in two teams. Otherwise it leaves in why the last condition that failed.
func (c *condition) match(who *identity.Verified, why *mismatch, then func(captures) bool) bool {
	if c.identity != "" && (who == nil || !slices.Contains(who.Issuers, c.identity)) {
		*why = mismatch{of: identityPart}
		return false
	}
	m := matcher{who: who, why: why, then: then}
	return m.match(c.claims, nil)
}

type matcher struct {
	who  *identity.Verified
	why  *mismatch
	then func(captures) bool
	ways int
}

func (m *matcher) match(claims []claim, captured captures) bool {
	if len(claims) == 0 {
		return m.then(captured)
	}
	claim := &claims[0]
	*m.why = mismatch{of: claimPart, claim: claim}
	for _, value := range m.who.Values(claim.path...) {
		for _, p := range claim.patterns {
			parts, ok := p.match(value)
			if !ok {
				continue
			}
			if len(parts) == 0 {
				// With nothing captured, no other item of the list could end differently.
				return m.match(claims[1:], captured)
			}
			next, ok := captured.with(p.captures, parts)
			if !ok {
				m.why.of, m.why.claim = capturePart, claim
			} else if m.ways++; m.ways <= maxWays && m.match(claims[1:], next) {
				return true
			}
		}
	}
	return false
}

// with adds values, unless one could be read as a glob or differs from what that name already has.
func (c captures) with(names, values []string) (captures, bool) {
	next := captures{}
	maps.Copy(next, c)
	for i, name := range names {
		if earlier, has := next[name]; has && earlier != values[i] || strings.ContainsAny(values[i], "*?[]") || strings.ContainsFunc(values[i], unicode.IsControl) {
			return nil, false
		}
		next[name] = values[i]
	}
	return next, true
}

func (c *condition) describe(who *identity.Verified, why mismatch) string {
	switch {
	case why.of == identityPart && who == nil:
		return "it needs the identity " + c.identity + ", and the host showed none that holds"
	case why.of == identityPart:
		return "it needs the identity " + c.identity + ", not " + strings.Join(who.Issuers, " or ")
	}
	path, values := strings.Join(why.claim.path, "."), who.Values(why.claim.path...)
	switch {
	case len(values) == 0:
		return "the JWT has no claim " + path
	case why.of == capturePart:
		return fmt.Sprintf("the claim %s is %.200q, and what is captured from that has a wildcard or a control character, or differs from another claim's", path, values)
	default:
		wanted := make([]string, len(why.claim.patterns))
		for i, p := range why.claim.patterns {
			wanted[i] = p.text
		}
		return fmt.Sprintf("the claim %s is %.200q, which does not match %q", path, values, wanted)
	}
}

// pattern is a glob in which ${x} captures one or more characters.
type pattern struct {
	text     string
	captures []string
	ends     ends
	// expression is nil for plain text.
	expression *regexp.Regexp
}

func compilePattern(text string) (p pattern, err error) {
	p = pattern{text: text, ends: endsOf(text)}
	globs := captureName.Split(text, -1)
	if len(globs) == 1 && !glob.IsPattern(text) {
		return p, nil
	}
	for _, use := range captureName.FindAllStringSubmatch(text, -1) {
		p.captures = append(p.captures, use[1])
	}
	for i := range globs {
		globs[i] = glob.Expression(globs[i])
	}
	p.expression, err = regexp.Compile(`(?s)\A` + strings.Join(globs, "(.+)") + `\z`)
	return p, err
}

func (p pattern) match(value string) (captured []string, ok bool) {
	if p.expression == nil || !p.ends.enclose(value) {
		return nil, p.expression == nil && value == p.text
	}
	parts := p.expression.FindStringSubmatch(value)
	if parts == nil {
		return nil, false
	}
	return parts[1:], true
}

// ends are the plain text that every match of a pattern starts and ends with.
type ends struct{ prefix, suffix string }

func endsOf(pattern string) ends {
	first, last := strings.IndexAny(pattern, "*?[$"), strings.LastIndexAny(pattern, "*?]}")
	if first < 0 {
		return ends{prefix: pattern}
	}
	return ends{pattern[:first], pattern[last+1:]}
}

func (e ends) enclose(text string) bool {
	return strings.HasPrefix(text, e.prefix) && strings.HasSuffix(text, e.suffix)
}
