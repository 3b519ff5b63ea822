package target

import (
	"fmt"
	"slices"
	"strings"
)

type operator string

const (
	term operator = ""
	and  operator = "and"
	or   operator = "or"
	not  operator = "not"
)

// Expr is a parsed target. It is safe for concurrent use.
type Expr struct {
	op       operator
	operands []*Expr
	// word is a term as a compound expression spells it.
	word string
	// matches is nil for a term that the id does not decide.
	matches func(id string) bool
}

// NeedsFacts reports whether e has a grain, pillar, subnet, nodegroup or range
// term, which only Salt can decide.
func (e *Expr) NeedsFacts() bool {
	if e.op == term {
		return e.matches == nil
	}
	return slices.ContainsFunc(e.operands, (*Expr).NeedsFacts)
}

// mayMatch reports whether e could match id, whatever facts that minion has.
func (e *Expr) mayMatch(id string) bool { return e.decide(id, true) }

// decide takes each undecidable term as unknown, which flips under a "not".
func (e *Expr) decide(id string, unknown bool) bool {
	switch e.op {
	case and:
		return !slices.ContainsFunc(e.operands, func(o *Expr) bool { return !o.decide(id, unknown) })
	case or:
		return slices.ContainsFunc(e.operands, func(o *Expr) bool { return o.decide(id, unknown) })
	case not:
		return !e.operands[0].decide(id, !unknown)
	}
	if e.matches == nil {
		return unknown
	}
	return e.matches(id)
}

// Expand returns those of accepted that e may match.
func (e *Expr) Expand(accepted []string) []string {
	return slices.DeleteFunc(slices.Clone(accepted), func(id string) bool { return !e.mayMatch(id) })
}

// Confine returns a compound target that matches what e does, but no minion
// outside ids, which is e's expansion over accepted and not empty. It returns
// "" if a list of those ids says the same.
func (e *Expr) Confine(ids, accepted []string) (string, error) {
	needsFacts := e.NeedsFacts()
	for _, id := range ids {
		// Even as one member of an array, ",db1," makes the minion db1 answer.
		if hasComma(id) || needsFacts && strings.ContainsFunc(id, isSpace) {
			return "", fmt.Errorf("the target takes in %q, which Salt would read as several ids; leave that minion out or rename it", id)
		}
	}
	if !needsFacts {
		return "", nil
	}
	fence := "L@" + strings.Join(ids, ",")
	// A minion searches the list's text for its id, so one named "a,b" answers to L@a,b.
	if slices.ContainsFunc(accepted, hasComma) {
		fence += " and not *,*"
	}
	return fence + " and ( " + e.compound() + " )", nil
}

func hasComma(id string) bool { return strings.Contains(id, ",") }

func (e *Expr) compound() string {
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
