// Package target reads Salt's target expressions as Salt does, and writes them
// back so that they reach no minion beyond a given set.
package target

import (
	"errors"
	"fmt"
	"regexp"
	"regexp/syntax"
	"strings"
	"unicode"

	"github.com/fleetpki/fleetpki/internal/base/glob"
)

const (
	maxWords   = 512
	maxDepth   = 32
	maxPattern = 1024
	// maxRegexpSize bounds the memory of all the regular expressions of one target.
	maxRegexpSize = 20_000
)

var (
	// Grain and pillar terms may name a delimiter before the @.
	factTerm = regexp.MustCompile(`^(?:[GPIJ].?|[NSR])@.`)
	// RE2 compiles these, but not to what they mean in Python.
	readDifferently = regexp.MustCompile(`\{,\d*\}|\[:\^?[a-z]+:\]`)

	factPrefixes = map[string]string{
		"grain": "G@", "grain_pcre": "P@", "pillar": "I@", "pillar_pcre": "J@",
		"ipcidr": "S@", "nodegroup": "N@", "range": "R@",
	}
)

// Parse reads a target of the given tgt_type. An empty type is glob.
func Parse(text, targetType string) (*Expr, error) {
	switch targetType {
	case "", "glob":
		return globTerm(text)
	case "pcre":
		if err := checkRegexpSize(text); err != nil {
			return nil, err
		}
		return regexpTerm(text)
	case "list":
		return List(strings.Split(text, ",")), nil
	case "compound":
		return parseCompound(text)
	}
	prefix, known := factPrefixes[targetType]
	if !known {
		return nil, fmt.Errorf("tgt_type %.40q cannot be checked against a scope; use glob, list, pcre or compound", targetType)
	}
	// A leading @ would turn the prefix's own @ into a delimiter.
	if text == "" || text[0] == '@' || strings.ContainsFunc(text, isSpace) {
		return nil, fmt.Errorf("a %s target must be one word that does not start with @; write ? for a space", targetType)
	}
	return &Expr{word: prefix + text}, nil
}

// List returns the target that names exactly these ids.
func List(ids []string) *Expr {
	listed := make(map[string]bool, len(ids))
	for _, id := range ids {
		listed[id] = true
	}
	return &Expr{matches: func(id string) bool { return listed[id] }}
}

// compileStart compiles a Python regular expression that is tied to the start
// of the text, as in re.match.
func compileStart(pattern string) (*regexp.Regexp, error) { return compile(pattern, "") }

// CompileWhole compiles a Python regular expression that must match all the text.
func CompileWhole(pattern string) (*regexp.Regexp, error) { return compile(pattern, `\z`) }

func compile(pattern, end string) (*regexp.Regexp, error) {
	if err := checkLength(pattern); err != nil {
		return nil, err
	}
	if part := readDifferently.FindString(pattern); part != "" {
		return nil, fmt.Errorf("%q means different things in Python and RE2; write counts like {0,3} and classes like [a-z]", part)
	}
	// Alone first, or "a)|(b" would break out of the anchors.
	if _, err := regexp.Compile(pattern); err != nil {
		return nil, fmt.Errorf("%w; use RE2 syntax, in which any text is .*", err)
	}
	return regexp.Compile(`\A(?:` + pattern + `)` + end)
}

func checkLength(pattern string) error {
	if len(pattern) > maxPattern {
		return fmt.Errorf("a pattern is longer than %d bytes; shorten it", maxPattern)
	}
	return nil
}

// checkRegexpSize goes before compiling, which writes out each repeat: a{1000} is a thousand steps.
func checkRegexpSize(patterns ...string) error {
	size := 0
	for _, pattern := range patterns {
		if err := checkLength(pattern); err != nil {
			return err
		}
		// Compiling reports a pattern that does not parse.
		if tree, err := syntax.Parse(pattern, syntax.Perl); err == nil {
			size += regexpSize(tree)
		}
		if size > maxRegexpSize {
			return errors.New("the regular expressions are too large with their repeats written out; use + or * for long repeats, or list ids with L@")
		}
	}
	return nil
}

func regexpSize(tree *syntax.Regexp) int {
	size := 1 + len(tree.Rune)
	for _, part := range tree.Sub {
		size += regexpSize(part)
	}
	return size * max(1, tree.Min, tree.Max)
}

func globTerm(pattern string) (*Expr, error) {
	if err := checkLength(pattern); err != nil {
		return nil, err
	}
	return &Expr{matches: func(id string) bool { return glob.Match(pattern, id) }}, nil
}

func regexpTerm(pattern string) (*Expr, error) {
	re, err := compileStart(pattern)
	if err != nil {
		return nil, err
	}
	return &Expr{matches: re.MatchString}, nil
}

// isSpace is what Python's str.split splits on, which is more than Go's spaces.
func isSpace(r rune) bool { return unicode.IsSpace(r) || '\x1c' <= r && r <= '\x1f' }

type parser struct{ words []string }

func parseCompound(text string) (*Expr, error) {
	var p parser
	var patterns []string
	for word := range strings.FieldsFuncSeq(text, isSpace) {
		if p.words = append(p.words, word); len(p.words) > maxWords {
			return nil, fmt.Errorf("the expression has more than %d words; list ids with L@", maxWords)
		}
		if pattern, ok := strings.CutPrefix(word, "E@"); ok {
			patterns = append(patterns, pattern)
		}
	}
	if err := checkRegexpSize(patterns...); err != nil {
		return nil, err
	}
	expr, err := p.union(0)
	if err == nil && len(p.words) > 0 {
		return nil, fmt.Errorf(`unexpected %.40q; join terms with "and" or "or", and pair the parentheses`, p.words[0])
	}
	return expr, err
}

func (p *parser) at(word string) bool { return len(p.words) > 0 && p.words[0] == word }

func (p *parser) take(word string) bool {
	found := p.at(word)
	if found {
		p.words = p.words[1:]
	}
	return found
}

func (p *parser) union(depth int) (*Expr, error) {
	return p.chain(or, depth, p.intersection, func() bool { return p.take("or") })
}

func (p *parser) intersection(depth int) (*Expr, error) {
	// Salt reads "a not b" as "a and not b".
	return p.chain(and, depth, p.negation, func() bool { return p.take("and") || p.at("not") })
}

func (p *parser) chain(op operator, depth int, operand func(int) (*Expr, error), more func() bool) (*Expr, error) {
	var operands []*Expr
	for ok := true; ok; ok = more() {
		next, err := operand(depth)
		if err != nil {
			return nil, err
		}
		operands = append(operands, next)
	}
	if len(operands) == 1 {
		return operands[0], nil
	}
	return &Expr{op: op, operands: operands}, nil
}

func (p *parser) negation(depth int) (*Expr, error) {
	negated := p.take("not")
	operand, err := p.operand(depth)
	if err != nil || !negated {
		return operand, err
	}
	return &Expr{op: not, operands: []*Expr{operand}}, nil
}

func (p *parser) operand(depth int) (*Expr, error) {
	if len(p.words) == 0 {
		return nil, errors.New("the expression ends where a term such as web* should be")
	}
	word := p.words[0]
	p.words = p.words[1:]
	switch word {
	case "and", "or", "not", ")":
		return nil, fmt.Errorf("%q stands where a term such as web* should be", word)
	case "(":
		if depth == maxDepth {
			return nil, fmt.Errorf("parentheses nest more than %d deep; flatten the expression", maxDepth)
		}
		inner, err := p.union(depth + 1)
		if err == nil && !p.take(")") {
			return nil, errors.New(`a "(" is not closed; put spaces around each parenthesis, and "and" or "or" between terms`)
		}
		return inner, err
	}
	term, err := parseTerm(word)
	if err != nil {
		return nil, err
	}
	term.word = word
	return term, nil
}

func parseTerm(word string) (*Expr, error) {
	if factTerm.MatchString(word) {
		return &Expr{}, nil
	}
	if ids, ok := strings.CutPrefix(word, "L@"); ok && ids != "" {
		return List(strings.Split(ids, ",")), nil
	}
	if pattern, ok := strings.CutPrefix(word, "E@"); ok && pattern != "" {
		return regexpTerm(pattern)
	}
	// To Salt "not (db*)" negates a glob that matches nothing, and so is every minion.
	if strings.HasPrefix(word, "(") || strings.HasSuffix(word, ")") {
		return nil, fmt.Errorf("%.40q would be read as a minion's name; put spaces around each parenthesis", word)
	}
	return globTerm(word)
}
