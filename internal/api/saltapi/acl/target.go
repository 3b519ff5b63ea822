package acl

import (
	"errors"
	"fmt"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
	"unicode"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/glob"
)

const (
	maxWords       = 512
	maxParentheses = 32
	maxPattern     = 1024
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

// targetOf reads the target of a call.
func targetOf(call lowstate.Call) (*target, error) {
	if call.TargetType == "list" {
		return listTarget(call.IDs), nil
	}
	return parseTarget(call.Target, call.TargetType)
}

// parseTarget reads a target of any tgt_type but list. An empty type is glob.
func parseTarget(text, targetType string) (*target, error) {
	switch targetType {
	case "", "glob":
		return globTerm(text)
	case "pcre":
		if err := checkRegexpSize(text); err != nil {
			return nil, err
		}
		return regexpTerm(text)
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
	return &target{word: prefix + text}, nil
}

// listTarget returns the target that names exactly these ids.
func listTarget(ids []string) *target {
	listed := make(map[string]bool, len(ids))
	for _, id := range ids {
		listed[id] = true
	}
	return &target{matches: func(id string) bool { return listed[id] }}
}

// compileWhole compiles a Python regular expression that must match all the text.
func compileWhole(pattern string) (*regexp.Regexp, error) { return compile(pattern, `\z`) }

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

func globTerm(pattern string) (*target, error) {
	if err := checkLength(pattern); err != nil {
		return nil, err
	}
	return &target{matches: func(id string) bool { return glob.Match(pattern, id) }}, nil
}

func regexpTerm(pattern string) (*target, error) {
	re, err := compile(pattern, "") // As in Python's re.match, only the start is anchored.
	if err != nil {
		return nil, err
	}
	return &target{matches: re.MatchString}, nil
}

// isSpace is what Python's str.split splits on, which is more than Go's spaces.
func isSpace(r rune) bool { return unicode.IsSpace(r) || '\x1c' <= r && r <= '\x1f' }

type parser struct{ words []string }

func parseCompound(text string) (*target, error) {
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

func (p *parser) union(depth int) (*target, error) {
	return p.chain(or, depth, p.intersection, func() bool { return p.take("or") })
}

func (p *parser) intersection(depth int) (*target, error) {
	// Salt reads "a not b" as "a and not b".
	return p.chain(and, depth, p.negation, func() bool { return p.take("and") || p.at("not") })
}

func (p *parser) chain(op operator, depth int, operand func(int) (*target, error), more func() bool) (*target, error) {
	var operands []*target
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
	return &target{op: op, operands: operands}, nil
}

func (p *parser) negation(depth int) (*target, error) {
	negated := p.take("not")
	operand, err := p.operand(depth)
	if err != nil || !negated {
		return operand, err
	}
	return &target{op: not, operands: []*target{operand}}, nil
}

func (p *parser) operand(depth int) (*target, error) {
	if len(p.words) == 0 {
		return nil, errors.New("the expression ends where a term such as web* should be")
	}
	word := p.words[0]
	p.words = p.words[1:]
	switch word {
	case "and", "or", "not", ")":
		return nil, fmt.Errorf("%q stands where a term such as web* should be", word)
	case "(":
		if depth == maxParentheses {
			return nil, fmt.Errorf("parentheses nest more than %d deep; flatten the expression", maxParentheses)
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

func parseTerm(word string) (*target, error) {
	if factTerm.MatchString(word) {
		return &target{}, nil
	}
	if ids, ok := strings.CutPrefix(word, "L@"); ok && ids != "" {
		return listTarget(strings.Split(ids, ",")), nil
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

type operator string

const (
	term operator = ""
	and  operator = "and"
	or   operator = "or"
	not  operator = "not"
)

// target is a parsed Salt target expression. It is safe for concurrent use.
type target struct {
	op       operator
	operands []*target
	// word is a term as a compound expression spells it.
	word string
	// matches is nil for a term that the id does not decide.
	matches func(id string) bool
}

// needsFacts reports whether e has a grain, pillar, subnet, nodegroup or range
// term, which only Salt can decide.
func (e *target) needsFacts() bool {
	if e.op == term {
		return e.matches == nil
	}
	return slices.ContainsFunc(e.operands, (*target).needsFacts)
}

// decide reports whether e matches id if each term that needs facts has the value unknown. That value
// flips under a "not", so that true gives the widest reading.
func (e *target) decide(id string, unknown bool) bool {
	switch e.op {
	case and:
		return !slices.ContainsFunc(e.operands, func(o *target) bool { return !o.decide(id, unknown) })
	case or:
		return slices.ContainsFunc(e.operands, func(o *target) bool { return o.decide(id, unknown) })
	case not:
		return !e.operands[0].decide(id, !unknown)
	}
	if e.matches == nil {
		return unknown
	}
	return e.matches(id)
}

// Reach returns the accepted ids that a call's target could match. Unless
// it is exact, some of them may lack the grains or the like that it asks for.
func Reach(call lowstate.Call, accepted []string) (ids []string, exact bool) {
	expr, err := targetOf(call)
	if err != nil {
		return accepted, false
	}
	return expr.expand(accepted), !expr.needsFacts()
}

// expand returns those of accepted that e could match, whatever grains and pillar those minions have.
func (e *target) expand(accepted []string) []string {
	return slices.DeleteFunc(slices.Clone(accepted), func(id string) bool { return !e.decide(id, true) })
}

// confine returns a compound target that matches what e does, but no minion
// outside ids, which is e's expansion over accepted and not empty. It returns
// "" if a list of those ids says the same.
func (e *target) confine(ids, accepted []string) (string, error) {
	needsFacts := e.needsFacts()
	for _, id := range ids {
		// Even as one member of an array, ",db1," makes the minion db1 answer.
		if hasComma(id) || needsFacts && strings.ContainsFunc(id, isSpace) {
			return "", fmt.Errorf("the target takes in %q, which Salt would read as several ids; leave that minion out or rename it", id)
		}
	}
	if !needsFacts {
		return "", nil
	}
	onlyIDs := "L@" + strings.Join(ids, ",")
	// A minion searches the list's text for its id, so one named "a,b" answers to L@a,b.
	if slices.ContainsFunc(accepted, hasComma) {
		onlyIDs += " and not *,*"
	}
	return onlyIDs + " and ( " + e.compound() + " )", nil
}

func hasComma(id string) bool { return strings.Contains(id, ",") }

func (e *target) compound() string {
	if e.op == term {
		return e.word
	}
	parts := make([]string, len(e.operands))
	for i, operand := range e.operands {
		parts[i] = operand.compound()
		// Salt pastes a nodegroup's words in place, without parentheses.
		bare := operand.op == term && !strings.HasPrefix(operand.word, "N@") || operand.op == not && e.op != not
		if !bare {
			parts[i] = "( " + parts[i] + " )"
		}
	}
	if e.op == not {
		return "not " + parts[0]
	}
	return strings.Join(parts, " "+string(e.op)+" ")
}
