package policy

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"iter"
	"regexp"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/identity"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
)

const (
	// MaxSize bounds the file. A thousand rules take about a quarter of it.
	MaxSize = 1 << 20
	// maxNodes and maxDepth bound what YAML's aliases can make of a small file.
	maxNodes, maxDepth = 500_000, 16

	defaultAdminTTL, maxAdminTTL = 8 * time.Hour, 7 * 24 * time.Hour
)

var (
	plainName   = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$`)
	captureName = regexp.MustCompile(`\$\{([A-Za-z_][A-Za-z0-9_]*)\}`)
)

// Parse reads a policy file. The error names the line of the first fault.
func Parse(text []byte) (*Policy, error) {
	if len(text) > MaxSize {
		return nil, fmt.Errorf("the policy is over the limit of %d MiB", MaxSize>>20)
	}
	var document, second yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	if err := decoder.Decode(&document); errors.Is(err, io.EOF) || err == nil && document.Content[0].Tag == "!!null" {
		// A file that a script left empty must not lift the protection of every extension.
		return nil, errors.New("line 1: the policy is empty; to have no rules, write `rules: []`")
	} else if err != nil {
		return nil, errors.New(strings.TrimPrefix(err.Error(), "yaml: "))
	}
	if err := decoder.Decode(&second); !errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("line %d: the policy is one YAML document; remove the second", max(second.Line, 1))
	}
	r := &reader{policy: &Policy{byName: map[string]*Rule{}}}
	top := r.fields(document.Content[0], "identities", "rules", "protected_extensions", "admins")
	for name, node := range r.entries(top["identities"]) {
		r.identity(name, node)
	}
	for _, node := range r.list(top["protected_extensions"]) {
		r.policy.protected = append(r.policy.protected, r.extension(node, "").Name())
	}
	for _, node := range r.sequence(top["rules"]) {
		r.rule(node)
	}
	for _, node := range r.sequence(top["admins"]) {
		r.admin(node)
	}
	if r.err != nil {
		return nil, r.err
	}
	r.policy.index = newIndex(r.policy.Rules)
	return r.policy, nil
}

// reader walks the document. It keeps the first fault, after which every node reads as empty.
type reader struct {
	policy *Policy
	err    error
	nodes  int
}

func (r *reader) failf(at *yaml.Node, format string, args ...any) {
	if r.err == nil {
		r.err = fmt.Errorf("line %d: %s", at.Line, fmt.Sprintf(format, args...))
	}
}

// visit follows an alias, and returns nil for a node that is absent or not of the wanted kind.
func (r *reader) visit(node *yaml.Node, kind yaml.Kind, wanted string) *yaml.Node {
	if node == nil || r.err != nil {
		return nil
	}
	if r.nodes++; r.nodes > maxNodes {
		r.failf(node, "the aliases expand to over %d values; write fewer", maxNodes)
	}
	target := cmp.Or(node.Alias, node)
	if target.Kind != kind || target.Tag == "!!null" {
		r.failf(node, "expected %s here", wanted)
		return nil
	}
	return target
}

// text returns a value as it is written, so that an account such as 012345 stays what it is.
func (r *reader) text(node *yaml.Node) string {
	if node = r.visit(node, yaml.ScalarNode, "a value"); node == nil {
		return ""
	}
	if node.Value == "" {
		r.failf(node, "this value is empty")
	} else if node.Style == 0 && strings.IndexAny(node.Value, "“”‘’") == 0 {
		r.failf(node, "%.80s has a word processor's quotes, which YAML takes for text; use straight ones", node.Value)
	}
	return node.Value
}

func (r *reader) sequence(node *yaml.Node) []*yaml.Node {
	if node = r.visit(node, yaml.SequenceNode, "a list, such as [],"); node == nil {
		return nil
	}
	return node.Content
}

// list is sequence, but also takes a single value for a list of one.
func (r *reader) list(node *yaml.Node) []*yaml.Node {
	if node != nil && cmp.Or(node.Alias, node).Kind == yaml.ScalarNode {
		return []*yaml.Node{node}
	}
	return r.sequence(node)
}

// some is list for a condition, where an empty list could be read as "any" or as "none".
func (r *reader) some(node *yaml.Node) []*yaml.Node {
	items := r.list(node)
	if node != nil && len(items) == 0 {
		r.failf(node, "this list is empty; give it a value, or remove its key")
	}
	return items
}

// entries yields the keys of a mapping, with their values.
func (r *reader) entries(node *yaml.Node) iter.Seq2[*yaml.Node, *yaml.Node] {
	return func(yield func(key, value *yaml.Node) bool) {
		if node = r.visit(node, yaml.MappingNode, "keys and values"); node == nil {
			return
		}
		seen := map[string]bool{}
		for pair := range slices.Chunk(node.Content, 2) {
			key := r.text(pair[0])
			if seen[key] {
				r.failf(pair[0], "%q is given twice; keep one", key)
			}
			if seen[key] = true; r.err != nil || !yield(pair[0], pair[1]) {
				return
			}
		}
	}
}

func (r *reader) fields(node *yaml.Node, known ...string) map[string]*yaml.Node {
	fields := map[string]*yaml.Node{}
	for key, value := range r.entries(node) {
		if !slices.Contains(known, key.Value) {
			r.failf(key, "unknown key %q%s", key.Value, display.KeyHint(key.Value, known))
		}
		fields[key.Value] = value
	}
	return fields
}

func (r *reader) name(node *yaml.Node) string {
	name := r.text(node)
	if !plainName.MatchString(name) {
		r.failf(node, "%.80q is no name; use up to 64 letters, digits, dots, dashes and underscores", name)
	}
	return name
}

func (r *reader) duration(node *yaml.Node) time.Duration {
	if node == nil {
		return 0
	}
	d, err := display.ParseDuration(r.text(node))
	if err != nil {
		r.failf(node, "%.80q is no duration; %v", node.Value, err)
	}
	return d
}

func (r *reader) extension(name *yaml.Node, value string) ca.Extension {
	extension, err := ca.NewExtension(r.text(name), value)
	if err != nil {
		r.failf(name, "%v", err)
	}
	return extension
}

func (r *reader) identity(name, node *yaml.Node) {
	f := r.fields(node, "issuer", "jwks", "audience", "ca")
	issuer := identity.Issuer{Name: r.name(name), URL: r.text(f["issuer"]), JWKS: r.text(f["jwks"]), Audience: r.text(f["audience"]), CA: r.text(f["ca"])}
	if issuer.URL == "" {
		r.failf(name, "the identity %s has no issuer; give the iss of its JWTs", issuer.Name)
	} else if err := issuer.Check(); err != nil {
		r.failf(name, "the identity %s: %v", issuer.Name, err)
	}
	r.policy.Issuers = append(r.policy.Issuers, issuer)
}

// condition reads the identity and the claims of a rule or an admin's entry.
func (r *reader) condition(f map[string]*yaml.Node) (c condition) {
	if c.identity = r.text(f["identity"]); c.identity == "" {
		if f["claims"] != nil {
			r.failf(f["claims"], "claims need an identity that signs them")
		}
		return c
	}
	if _, known := r.policy.Issuer(c.identity); !known {
		r.failf(f["identity"], "there is no identity %q; add it under identities", c.identity)
	}
	r.claims(&c, nil, f["claims"])
	return c
}

func (r *reader) claims(c *condition, path []string, node *yaml.Node) {
	found := false
	for key, value := range r.entries(node) {
		found = true
		claim := claim{path: append(slices.Clip(path), key.Value)}
		if len(claim.path) > maxDepth {
			r.failf(key, "claims are nested more than %d deep", maxDepth)
		} else if cmp.Or(value.Alias, value).Kind == yaml.MappingNode {
			r.claims(c, claim.path, value)
			continue
		}
		for i, item := range r.some(value) {
			p, err := compilePattern(r.template(item))
			if err != nil {
				r.failf(item, "%v", err)
			} else if i > 0 && !slices.Equal(slices.Sorted(slices.Values(p.captures)), slices.Sorted(slices.Values(claim.patterns[0].captures))) {
				r.failf(item, "the alternatives of a claim must all capture the same parts")
			}
			claim.patterns, c.captures = append(claim.patterns, p), append(c.captures, p.captures...)
		}
		c.claims = append(c.claims, claim)
	}
	if node != nil && !found {
		r.failf(node, "these claims are empty; give one, or remove their key")
	}
}

// template returns text in which every ${ begins a well-formed name.
func (r *reader) template(node *yaml.Node) string {
	text := r.text(node)
	if strings.Contains(captureName.ReplaceAllString(text, ""), "${") {
		r.failf(node, "%.80q has a ${ that is not of the form ${name}", text)
	}
	return text
}

// filled is template for text that uses what the claims have captured.
func (r *reader) filled(node *yaml.Node, c condition) string {
	text := r.template(node)
	for _, used := range captureName.FindAllStringSubmatch(text, -1) {
		if !slices.Contains(c.captures, used[1]) {
			r.failf(node, "no claim captures %s", used[0])
		}
	}
	for _, name := range c.captures {
		if strings.Contains(text, "$"+name) {
			r.failf(node, "$%s would stay as it is written; write ${%[1]s}", name)
		}
	}
	return text
}

func (r *reader) rule(node *yaml.Node) {
	f := r.fields(node, "name", "identity", "claims", "from", "master", "names", "extensions", "cert_ttl", "retire_after", "may")
	if f["name"] == nil || f["names"] == nil {
		r.failf(node, "a rule needs a name, and the names that it admits")
		return
	}
	rule := &Rule{
		Name: r.name(f["name"]), Master: r.text(f["master"]), condition: r.condition(f),
		CertTTL: r.duration(f["cert_ttl"]), RetireAfter: r.duration(f["retire_after"]),
	}
	for _, item := range r.some(f["from"]) {
		network, err := netaddr.ParseNetwork(r.text(item))
		if err != nil {
			r.failf(item, "%v", err)
		}
		rule.from = append(rule.from, network)
	}
	for _, item := range r.some(f["names"]) {
		if strings.Contains(item.Value, ", ") {
			r.failf(item, "%.80q would be one name; write a list, as in [a, b]", item.Value)
		}
		rule.names = append(rule.names, newNamePattern(r.filled(item, rule.condition)))
	}
	for key, value := range r.entries(f["extensions"]) {
		extension := r.extension(key, r.filled(value, rule.condition))
		if slices.ContainsFunc(rule.extensions, func(e ca.Extension) bool { return e.OID.Equal(extension.OID) }) {
			r.failf(key, "%s is given twice; keep one", extension.Name())
		}
		rule.extensions = append(rule.extensions, extension)
	}
	allowed := []Right{Replace, Leave}
	if rule.Master != "" {
		allowed = []Right{Accept, Delete}
	}
	for _, item := range r.list(f["may"]) {
		if rule.rights = append(rule.rights, Right(r.text(item))); !slices.Contains(allowed, Right(item.Value)) {
			r.failf(item, "this rule cannot allow %q; may takes %s and %s", item.Value, allowed[0], allowed[1])
		}
	}
	switch {
	case r.policy.byName[rule.Name] != nil:
		r.failf(f["name"], "another rule is named %s", rule.Name)
	case rule.Master != "" && (rule.identity != "" || rule.from != nil || rule.extensions != nil || rule.CertTTL != 0):
		r.failf(f["master"], "a master's rule takes no identity, from, extensions or cert_ttl")
	case rule.Master != "" && rule.rights == nil:
		r.failf(node, "the rule %s would allow its master nothing; add `may: [accept, delete]`, or one of those", rule.Name)
	case rule.Master == "" && rule.identity == "" && rule.from == nil:
		r.failf(node, "the rule %s would admit anyone; give it an identity, or a network in from", rule.Name)
	case rule.identity == "" && rule.May(Replace):
		r.failf(f["may"], "replace needs an identity, or anyone on that network could take any host's name")
	}
	r.policy.Rules, r.policy.byName[rule.Name] = append(r.policy.Rules, rule), rule
}

func (r *reader) admin(node *yaml.Node) {
	f := r.fields(node, "identity", "claims", "role", "name", "patterns", "extensions", "ttl")
	if f["identity"] == nil || f["claims"] == nil {
		r.failf(node, "an admin needs an identity, and claims that say which of its users are meant")
		return
	}
	entry := adminEntry{condition: r.condition(f), ttl: cmp.Or(r.duration(f["ttl"]), defaultAdminTTL)}
	if issuer, _ := r.policy.Issuer(entry.identity); issuer.Audience == "" {
		r.failf(f["identity"], "the identity %s has no audience, so a JWT that was meant for another service would do; give it one", entry.identity)
	}
	if entry.role = map[string]pb.Role{"admin": pb.Role_ROLE_ADMIN, "viewer": pb.Role_ROLE_VIEWER}[r.text(f["role"])]; entry.role == pb.Role_ROLE_UNSPECIFIED {
		r.failf(cmp.Or(f["role"], node), "write `role: admin`, or `role: viewer` for one who changes nothing")
	}
	if entry.role == pb.Role_ROLE_VIEWER && f["extensions"] != nil {
		r.failf(f["extensions"], "a viewer grants nothing; leave out extensions")
	}
	if entry.ttl > maxAdminTTL {
		r.failf(f["ttl"], "an admin by identity lasts 7d at most")
	}
	entry.name = r.filled(f["name"], entry.condition)
	for _, item := range r.some(f["patterns"]) {
		entry.patterns = append(entry.patterns, r.filled(item, entry.condition))
	}
	for key, values := range r.entries(f["extensions"]) {
		entitlement := &pb.Entitlement{Name: r.extension(key, "").Name()}
		for _, item := range r.some(values) {
			entitlement.Values = append(entitlement.Values, r.filled(item, entry.condition))
		}
		entry.extensions = append(entry.extensions, entitlement)
	}
	// An admin without patterns could set the policy, and so lift its own limit on extensions.
	if f["extensions"] != nil && entry.patterns == nil {
		entry.patterns = []string{"*"}
	}
	r.policy.admins = append(r.policy.admins, entry)
}
