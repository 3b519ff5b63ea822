package acl

import (
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const everyoneElse = "*"

// Policy is a loaded external_auth section. It never changes, and is safe for
// concurrent use.
type Policy struct {
	backends map[string]backend
	warnings []string
}

type backend struct {
	settings      map[string]*yaml.Node
	users, groups map[string]*grant
}

// grant is what one user or group entry gives.
type grant struct {
	rules []rule
	// configured holds the rules as they were written.
	configured []lowstate.Value
}

// Load reads the value of external_auth; an absent one grants nothing. Unless
// allowUnsafe, it refuses a rule that runs shell commands on every minion.
func Load(externalAuth *yaml.Node, allowUnsafe bool) (*Policy, error) {
	policy := &Policy{backends: map[string]backend{}}
	if isNull(externalAuth) {
		return policy, nil
	}
	budget := maxNodes
	root, err := flatten(externalAuth, 0, &budget)
	if err != nil {
		return nil, err
	}
	if root.Kind != yaml.MappingNode {
		return nil, errorAt(root, "external_auth must map backends to users, as in file: {alice: [test.ping]}")
	}
	l := newLoader(allowUnsafe)
	for _, e := range entries(root) {
		if policy.backends[e.key.Value], err = l.backend(e); err != nil {
			return nil, err
		}
	}
	policy.warnings = l.warnings
	return policy, nil
}

func (l *loader) backend(section entry) (backend, error) {
	b := backend{settings: map[string]*yaml.Node{}, users: map[string]*grant{}, groups: map[string]*grant{}}
	if section.value.Kind != yaml.MappingNode {
		return b, errorAt(section.key, "backend %q must map users to rules, as in alice: [test.ping]", section.key.Value)
	}
	for _, e := range entries(section.value) {
		if setting, ok := strings.CutPrefix(e.key.Value, "^"); ok {
			b.settings[setting] = e.value
			continue
		}
		granted, err := l.grant(e)
		if err != nil {
			return b, err
		}
		if group, ok := strings.CutSuffix(e.key.Value, "%"); ok {
			b.groups[group] = granted
		} else {
			b.users[e.key.Value] = granted
		}
	}
	return b, nil
}

// Warnings describes, by line, the rules that may not do what their author meant.
func (p *Policy) Warnings() []string { return slices.Clone(p.warnings) }

// Backends maps each eauth name to its ^keys, without the ^.
func (p *Policy) Backends() map[string]map[string]*yaml.Node {
	all := make(map[string]map[string]*yaml.Node, len(p.backends))
	for name, b := range p.backends {
		all[name] = b.settings
	}
	return all
}

// For returns the rights of login: its own rules, or failing that those of '*',
// and those of its groups.
func (p *Policy) For(login *pb.Login) Rights {
	var rights Rights
	b := p.backends[login.GetEauth()]
	if own, named := b.users[login.GetName()]; named {
		rights.grants = append(rights.grants, own)
	} else if fallback, ok := b.users[everyoneElse]; ok {
		rights.grants = append(rights.grants, fallback)
	}
	for _, group := range login.GetGroups() {
		if granted, ok := b.groups[group]; ok && !slices.Contains(rights.grants, granted) {
			rights.grants = append(rights.grants, granted)
		}
	}
	return rights
}

const (
	maxNodes = 200_000
	maxDepth = 32
)

func errorAt(node *yaml.Node, format string, args ...any) error {
	return errkind.Invalid.Errorf("line %d: %w", node.Line, fmt.Errorf(format, args...))
}

// flatten copies node with its aliases and merge keys resolved. The budget
// counts each use of an anchor, so a small file cannot expand without end.
func flatten(node *yaml.Node, depth int, budget *int) (*yaml.Node, error) {
	if *budget--; *budget < 0 {
		return nil, errorAt(node, "external_auth holds more than %d values once anchors are expanded; give shared rules to a group", maxNodes)
	}
	if depth > maxDepth {
		return nil, errorAt(node, "external_auth nests more than %d deep; look for an anchor that is used inside itself", maxDepth)
	}
	if node.Kind == yaml.AliasNode {
		return flatten(node.Alias, depth+1, budget)
	}
	flat := *node
	flat.Content = make([]*yaml.Node, len(node.Content))
	for i, child := range node.Content {
		var err error
		if flat.Content[i], err = flatten(child, depth+1, budget); err != nil {
			return nil, err
		}
	}
	if flat.Kind == yaml.MappingNode {
		return &flat, merge(&flat)
	}
	return &flat, nil
}

// merge checks a mapping's keys, and replaces << by the entries that it brings.
func merge(mapping *yaml.Node) error {
	var content, inherited []*yaml.Node
	lines := map[string]int{}
	for _, e := range entries(mapping) {
		if e.key.ShortTag() == "!!merge" {
			inherited = append(inherited, items(e.value)...)
			continue
		}
		if e.key.Kind != yaml.ScalarNode || e.key.Value == "" {
			return errorAt(e.key, "a key must be text; put it in quotes")
		}
		if first, twice := lines[e.key.Value]; twice {
			return errorAt(e.key, "%q is also on line %d; join the two entries", e.key.Value, first)
		}
		lines[e.key.Value] = e.key.Line
		content = append(content, e.key, e.value)
	}
	for _, parent := range inherited {
		if parent.Kind != yaml.MappingNode {
			return errorAt(parent, "<< takes the anchor of a mapping; share a list of rules as - *name")
		}
		for _, e := range entries(parent) {
			if _, overridden := lines[e.key.Value]; !overridden {
				lines[e.key.Value] = e.key.Line
				content = append(content, e.key, e.value)
			}
		}
	}
	mapping.Content = content
	return nil
}

type entry struct{ key, value *yaml.Node }

func entries(mapping *yaml.Node) []entry {
	var all []entry
	for i := 0; i+1 < len(mapping.Content); i += 2 {
		all = append(all, entry{mapping.Content[i], mapping.Content[i+1]})
	}
	return all
}

// items returns a list's members, or a lone value as a list of one. Lists
// within lists are spliced, since that is how an anchor shares rules.
func items(node *yaml.Node) []*yaml.Node {
	if node.Kind != yaml.SequenceNode {
		return []*yaml.Node{node}
	}
	var all []*yaml.Node
	for _, child := range node.Content {
		all = append(all, items(child)...)
	}
	return all
}

func isNull(node *yaml.Node) bool { return node.ShortTag() == "!!null" }

func isText(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && !isNull(node) }

func asValue(node *yaml.Node) lowstate.Value {
	switch {
	case node.Kind == yaml.MappingNode:
		object := map[string]lowstate.Value{}
		for _, e := range entries(node) {
			object[e.key.Value] = asValue(e.value)
		}
		return object
	case node.Kind == yaml.SequenceNode:
		list := []lowstate.Value{}
		for _, item := range items(node) {
			list = append(list, asValue(item))
		}
		return list
	case isNull(node):
		return nil
	}
	return node.Value
}
