package acl

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
)

var (
	moduleName   = regexp.MustCompile(`^[\w-]+$`)
	functionName = regexp.MustCompile(`^[\w-]+\.[\w-]+$`)
)

// rule grants some functions.
type rule struct {
	clients []lowstate.Client
	// module, if set, is the only module; pattern then sees the rest of the name.
	module string
	// pattern is nil for every function.
	pattern *regexp.Regexp
	// scope is nil for any target.
	scope *target
	// limits are alternatives; none means any arguments.
	limits []limit
}

// subject returns the part of a function's name that the pattern sees.
func (r rule) subject(client lowstate.Client, function string) (string, bool) {
	if !slices.Contains(r.clients, client) {
		return "", false
	}
	if r.module == "" {
		return function, true
	}
	return strings.CutPrefix(function, r.module+".")
}

func (r rule) names(client lowstate.Client, function string) bool {
	subject, ok := r.subject(client, function)
	return ok && (r.pattern == nil || r.pattern.MatchString(subject))
}

func (r rule) takesArguments(client lowstate.Client, function lowstate.Function) bool {
	return len(r.limits) == 0 || slices.ContainsFunc(r.limits, func(l limit) bool { return l.allows(client, function) })
}

type loader struct {
	allowUnsafe bool
	// Anchors repeat patterns and warnings; each is made once.
	patterns map[string]*regexp.Regexp
	warned   map[string]bool
	warnings []string
}

func newLoader(allowUnsafe bool) *loader {
	return &loader{allowUnsafe: allowUnsafe, patterns: map[string]*regexp.Regexp{}, warned: map[string]bool{}}
}

func (l *loader) pattern(node *yaml.Node) (*regexp.Regexp, error) {
	if re, ok := l.patterns[node.Value]; ok {
		return re, nil
	}
	re, err := compileWhole(node.Value)
	if err != nil {
		return nil, errorAt(node, "pattern %.80q: %w", node.Value, err)
	}
	l.patterns[node.Value] = re
	return re, nil
}

func (l *loader) grant(holder entry) (*grant, error) {
	l.reviewHolder(holder.key)
	granted := &grant{}
	if isNull(holder.value) {
		return granted, nil
	}
	if holder.value.Kind != yaml.SequenceNode {
		return nil, errorAt(holder.key, "%q needs a list of rules, as in [test.ping]; a backend's setting starts with ^", holder.key.Value)
	}
	for _, item := range items(holder.value) {
		rules, err := l.rules(item)
		if err != nil {
			return nil, err
		}
		granted.rules = append(granted.rules, rules...)
		granted.configured = append(granted.configured, asValue(item))
	}
	return granted, nil
}

// rules reads one item of a user's list.
func (l *loader) rules(item *yaml.Node) ([]rule, error) {
	if isText(item) && strings.HasPrefix(item.Value, "@") {
		whole, err := masterRule(item)
		if err != nil {
			return nil, err
		}
		return []rule{whole}, l.review(whole, item)
	}
	base := rule{clients: []lowstate.Client{lowstate.Local}}
	functions := []*yaml.Node{item}
	if !isText(item) {
		e, err := soleEntry(item)
		if err != nil {
			return nil, err
		}
		if e.value.Kind == yaml.MappingNode || isNull(e.value) {
			return nil, errorAt(e.key, "%q is read as a scope and needs a list of functions; to limit arguments on any minion write '*': [FUNCTION: {args: [...]}]", e.key.Value)
		}
		if strings.HasPrefix(e.key.Value, "@") {
			base, err = masterRule(e.key)
		} else {
			base.scope, err = parseScope(e.key)
		}
		if err != nil {
			return nil, err
		}
		functions = items(e.value)
	}
	rules := make([]rule, len(functions))
	for i, function := range functions {
		var err error
		if rules[i], err = l.function(base, function); err != nil {
			return nil, err
		}
	}
	return rules, nil
}

// function completes r with a function's pattern and limits.
func (l *loader) function(r rule, node *yaml.Node) (rule, error) {
	if !isText(node) {
		e, err := soleEntry(node)
		if err != nil {
			return r, err
		}
		if r.limits, err = l.limits(e); err != nil {
			return r, err
		}
		node = e.key
	}
	if strings.HasPrefix(node.Value, "@") {
		return r, errorAt(node, "%q cannot stand inside another rule; move it to the user's own list", node.Value)
	}
	var err error
	if r.pattern, err = l.pattern(node); err != nil {
		return r, err
	}
	return r, l.review(r, node)
}

func soleEntry(node *yaml.Node) (entry, error) {
	if node.Kind != yaml.MappingNode || len(node.Content) != 2 {
		return entry{}, errorAt(node, `a rule is a pattern or a mapping with one key; start each rule with "- " and check the indentation`)
	}
	return entries(node)[0], nil
}

func masterRule(node *yaml.Node) (rule, error) {
	switch name := node.Value[1:]; {
	case name == "runner" || name == "runners":
		return rule{clients: []lowstate.Client{lowstate.Runner}}, nil
	case name == "wheel" || name == "wheels":
		return rule{clients: []lowstate.Client{lowstate.Wheel}}, nil
	case moduleName.MatchString(name):
		return rule{clients: []lowstate.Client{lowstate.Runner, lowstate.Wheel}, module: name}, nil
	}
	return rule{}, errorAt(node, "%q must be @runner, @wheel or one module's name; list functions under it, as in '@key': [accept]", node.Value)
}

func parseScope(node *yaml.Node) (*target, error) {
	if strings.TrimSpace(node.Value) == "*" {
		return nil, nil
	}
	if strings.HasPrefix(node.Value, "ldap(") {
		return nil, errorAt(node, "scope %.80q: minions are not looked up in LDAP; name them by id with globs, L@ or E@", node.Value)
	}
	scope, err := parseTarget(node.Value, "compound")
	if err != nil {
		return nil, errorAt(node, "scope %.80q: %w", node.Value, err)
	}
	if scope.needsFacts() {
		return nil, errorAt(node, "scope %.80q rests on grains, pillar, subnets, ranges or nodegroups, which the authority cannot see; name minions by id with globs, L@ or E@", node.Value)
	}
	return scope, nil
}

// limit is one allowed form of a function's arguments. A nil pattern takes any value.
type limit struct {
	args   []*regexp.Regexp
	kwargs map[string]*regexp.Regexp
}

func (l *loader) limits(function entry) ([]limit, error) {
	var all []limit
	for _, node := range items(function.value) {
		if node.Kind != yaml.MappingNode {
			return nil, errorAt(node, "the limits of %q must look like {args: [...], kwargs: {...}}; for none, drop the colon", function.key.Value)
		}
		one, err := l.limit(node)
		if err != nil {
			return nil, err
		}
		all = append(all, one)
	}
	if len(all) == 0 {
		return nil, errorAt(function.key, "%q has an empty list of limits; add one, or drop the colon to allow any arguments", function.key.Value)
	}
	return all, nil
}

func (l *loader) limit(node *yaml.Node) (limit, error) {
	result := limit{kwargs: map[string]*regexp.Regexp{}}
	for _, e := range entries(node) {
		switch {
		case e.key.Value == "args" && e.value.Kind == yaml.SequenceNode:
			for _, arg := range e.value.Content {
				re, err := l.argumentPattern(arg)
				if err != nil {
					return result, err
				}
				result.args = append(result.args, re)
			}
		case e.key.Value == "kwargs" && e.value.Kind == yaml.MappingNode:
			for _, kwarg := range entries(e.value) {
				re, err := l.argumentPattern(kwarg.value)
				if err != nil {
					return result, err
				}
				result.kwargs[kwarg.key.Value] = re
			}
		default:
			return result, errorAt(e.key, "%q does not fit here; a limit has args, which is a list, and kwargs, which is a mapping", e.key.Value)
		}
	}
	return result, nil
}

func (l *loader) argumentPattern(node *yaml.Node) (*regexp.Regexp, error) {
	if isNull(node) {
		return nil, nil
	}
	if !isText(node) {
		return nil, errorAt(node, "an argument's limit is a pattern or null; put a pattern that starts with [ or { in quotes")
	}
	l.reviewArgument(node)
	return l.pattern(node)
}

// allows takes the listed arguments and no others. Signatures are unknown here, and any
// other might undo the limit, as pkgs= replaces the name in pkg.install.
func (l limit) allows(client lowstate.Client, function lowstate.Function) bool {
	if len(function.Args) != len(l.args) || len(function.Kwargs) != len(l.kwargs) {
		return false
	}
	for i, pattern := range l.args {
		if !fits(pattern, function.Args[i], client) {
			return false
		}
	}
	for name, pattern := range l.kwargs {
		if value, given := function.Kwargs[name]; !given || !fits(pattern, value, client) {
			return false
		}
	}
	return true
}

// fits matches single values only: a pattern says nothing about the members of
// a list or a mapping.
func fits(pattern *regexp.Regexp, value lowstate.Value, client lowstate.Client) bool {
	if pattern == nil {
		return true
	}
	switch value := value.(type) {
	case string:
		if client != lowstate.Wheel {
			return pattern.MatchString(value)
		}
		// The wheel reads "web1,*" as two patterns.
		return !slices.ContainsFunc(strings.Split(value, ","), func(part string) bool { return !pattern.MatchString(part) })
	case json.Number:
		// The text of 1e9 says little about its value.
		return !strings.ContainsAny(value.String(), "eE") && pattern.MatchString(value.String())
	case bool:
		if value {
			return pattern.MatchString("True") || pattern.MatchString("true")
		}
		return pattern.MatchString("False") || pattern.MatchString("false")
	}
	return false
}
