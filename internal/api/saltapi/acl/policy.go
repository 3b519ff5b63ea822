// Package acl decides what a salt-api user may run, from external_auth rules in
// Salt's syntax. The upstream sees one service account, so this is the only
// check of each user's rights. docs/salt-api-acl.md is the reference.
package acl

import (
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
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
	if externalAuth != nil && externalAuth.Kind == yaml.DocumentNode && len(externalAuth.Content) == 1 {
		externalAuth = externalAuth.Content[0]
	}
	if externalAuth == nil || isNull(externalAuth) {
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
