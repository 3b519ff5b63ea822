package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/identity"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
)

// Policy is a parsed policy file. The zero Policy has no rules and protects nothing.
type Policy struct {
	Issuers []identity.Issuer
	Rules   []*Rule

	byName    map[string]*Rule
	index     index
	protected []string
	admins    []adminEntry
}

// Issuer returns the identity with a name.
func (p *Policy) Issuer(name string) (identity.Issuer, bool) {
	if i := slices.IndexFunc(p.Issuers, func(issuer identity.Issuer) bool { return issuer.Name == name }); i >= 0 {
		return p.Issuers[i], true
	}
	return identity.Issuer{}, false
}

// Rule returns the rule with a name, or nil.
func (p *Policy) Rule(name string) *Rule { return p.byName[name] }

// Protects reports whether only a rule, a token or an entitled admin may grant an extension.
func (p *Policy) Protects(e ca.Extension) bool { return slices.Contains(p.protected, e.Name()) }

// Right is something that a rule allows besides admission.
type Right string

// Replace lets a new key take over a name, and Leave lets a host clean itself. Accept and Delete are for a Salt master's requests.
const (
	Replace Right = "replace"
	Leave   Right = "leave"
	Accept  Right = "accept"
	Delete  Right = "delete"
)

// Rule admits the hosts that meet its conditions.
type Rule struct {
	Name string
	// Master, if set, is a glob over the frontends whose Salt masters' requests this rule is for. It then fits no host's own.
	Master string
	// CertTTL and RetireAfter are zero unless the rule sets them.
	CertTTL, RetireAfter time.Duration

	condition
	from       []netip.Prefix
	names      []namePattern
	extensions []ca.Extension
	rights     []Right
}

// May reports whether a rule, which may be nil, allows something.
func (r *Rule) May(right Right) bool { return r != nil && slices.Contains(r.rights, right) }

// Host is what is known of a host that asks.
type Host struct {
	Kind pb.Kind
	Name string
	// Identity is nil if it showed none.
	Identity *identity.Verified
	// Source is invalid where the host's address is not known, as for a key that a master passes on.
	Source netip.Addr
}

// Fit is a rule that fits a host, with what its claims captured.
type Fit struct {
	*Rule
	captured captures
}

// Extensions returns what the CA is to write.
func (f *Fit) Extensions() []ca.Extension {
	extensions := slices.Clone(f.extensions)
	for i := range extensions {
		extensions[i].Value = f.captured.fill(extensions[i].Value)
	}
	return extensions
}

// Covers reports whether the rule gives this host a name, as its own or as an alt name.
func (f *Fit) Covers(kind pb.Kind, name string) bool {
	return slices.ContainsFunc(f.names, func(p namePattern) bool { return glob.Match(foldFor(kind, f.captured.fill(p.text)), name) })
}

// Match returns the first rule that fits a host, or nil.
func (p *Policy) Match(h Host) *Fit {
	for _, place := range p.index.candidates(h) {
		if fit, _ := p.Rules[place].fit(h); fit != nil {
			return fit
		}
	}
	return nil
}

// ForMaster returns the first rule that gives the Salt master beside a frontend a right over an id, or nil.
func (p *Policy) ForMaster(frontend, id string, right Right) *Rule {
	for _, place := range p.index.candidates(Host{Kind: pb.Kind_KIND_SALT, Name: id}) {
		rule := p.Rules[place]
		if rule.May(right) && glob.Match(netaddr.FoldCase(rule.Master), netaddr.FoldCase(frontend)) && (&Fit{Rule: rule}).Covers(pb.Kind_KIND_SALT, id) {
			return rule
		}
	}
	return nil
}

// Explain says of each rule whether it fits a host, and if not, why.
func (p *Policy) Explain(h Host) []*pb.RuleVerdict {
	verdicts := make([]*pb.RuleVerdict, len(p.Rules))
	for i, rule := range p.Rules {
		fit, why := rule.fit(h)
		verdicts[i] = &pb.RuleVerdict{Rule: rule.Name, Fits: fit != nil}
		if fit == nil {
			verdicts[i].Reason = rule.describe(h, why)
		}
	}
	return verdicts
}

// mismatch says which condition failed. It is put into words only for Explain.
type mismatch struct {
	of    part
	claim *claim
	// captured is what the claims had captured by then.
	captured captures
}

type part int

const (
	masterPart part = iota
	identityPart
	claimPart
	capturePart
	sourcePart
	namePart
)

func (r *Rule) fit(h Host) (fit *Fit, why mismatch) {
	if r.Master != "" {
		return nil, mismatch{of: masterPart}
	}
	r.match(h.Identity, &why, func(captured captures) bool {
		if f := (&Fit{r, captured}); r.from != nil && !slices.ContainsFunc(r.from, func(n netip.Prefix) bool { return n.Contains(h.Source) }) {
			why = mismatch{of: sourcePart}
		} else if !f.Covers(h.Kind, h.Name) {
			why = mismatch{of: namePart, captured: captured}
		} else {
			fit = f
		}
		return fit != nil
	})
	return fit, why
}

func (r *Rule) describe(h Host, why mismatch) string {
	switch why.of {
	case masterPart:
		return "it is for requests from the Salt master beside " + r.Master
	case sourcePart:
		if !h.Source.IsValid() {
			return fmt.Sprintf("it needs an address in %v, and the host's is not known", r.from)
		}
		return fmt.Sprintf("the address %s is not in %v", h.Source, r.from)
	case namePart:
		names := make([]string, len(r.names))
		for i, p := range r.names {
			names[i] = why.captured.fill(p.text)
		}
		return fmt.Sprintf("it admits %.200q, not the name %q", names, h.Name)
	default:
		return r.condition.describe(h.Identity, why)
	}
}

// adminEntry makes an admin of whoever meets its condition. Its texts may use what that captures.
type adminEntry struct {
	condition
	role       pb.Role
	name       string
	patterns   []string
	extensions []*pb.Entitlement
	ttl        time.Duration
}

// MatchAdmin returns the grant of the first admin's entry that fits an identity, and how long that
// lasts. The error says why each entry does not fit.
func (p *Policy) MatchAdmin(who *identity.Verified) (grant *pb.Grant, ttl time.Duration, err error) {
	reasons := []string{"no entry under admins in the policy fits this identity"}
	for i, entry := range p.admins {
		var why mismatch
		if entry.match(who, &why, func(captured captures) bool {
			name := peerid.IdentityAdmin(entry.identity, cmp.Or(captured.fill(entry.name), who.User()))
			grant = &pb.Grant{Role: entry.role, Name: name, Patterns: captured.fillAll(entry.patterns)}
			for _, e := range entry.extensions {
				grant.Extensions = append(grant.Extensions, &pb.Entitlement{Name: e.GetName(), Values: captured.fillAll(e.GetValues())})
			}
			return true
		}) {
			return grant, entry.ttl, nil
		}
		if why.of != identityPart {
			reasons = append(reasons, fmt.Sprintf("for entry %d, %s", i+1, entry.describe(who, why)))
		}
	}
	return nil, 0, errors.New(strings.Join(reasons, "; "))
}

// AdminAudiences returns those of the identities that admins' entries name, each once.
func (p *Policy) AdminAudiences() (audiences []string) {
	for _, entry := range p.admins {
		if issuer, _ := p.Issuer(entry.identity); !slices.Contains(audiences, issuer.Audience) {
			audiences = append(audiences, issuer.Audience)
		}
	}
	return audiences
}

// namePattern is a glob over names, which may use captured values.
type namePattern struct {
	text string
	// ends are in lower case.
	ends ends
}

func newNamePattern(text string) namePattern {
	return namePattern{text, endsOf(netaddr.FoldCase(text))}
}

// foldFor lowers a certname. It lowers only ASCII, since Unicode would make a k of the Kelvin sign in a claim.
func foldFor(kind pb.Kind, name string) string {
	if kind != pb.Kind_KIND_PUPPET {
		return name
	}
	return netaddr.FoldCase(name)
}

// Identity returns the name of the identity that a rule asks for, if any.
func (r *Rule) Identity() string { return r.identity }

// HasClaims reports whether a rule asks anything of a JWT but its issuer.
func (r *Rule) HasClaims() bool { return len(r.claims) > 0 }

// Summary counts what the policy has.
func (p *Policy) Summary() string {
	return fmt.Sprintf("identities: %d, rules: %d, protected extensions: %d, admins: %d", len(p.Issuers), len(p.Rules), len(p.protected), len(p.admins))
}
