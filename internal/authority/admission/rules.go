package admission

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/identity"
	"github.com/fleetpki/fleetpki/internal/authority/policy"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
)

// ByRule is what the policy's rules make of a host's identity and address.
type ByRule struct {
	policy *policy.Policy
	host   policy.Host
	fit    *policy.Fit
}

// Fits reports whether any rule does. Only then are these facts worth a decision.
func (f ByRule) Fits() bool { return f.fit != nil }

// MatchRules verifies a host's JWT, if it shows one, and finds the first rule that fits. claim has
// the name and key that the JWT must be for. An issuer may be slow, so the request gives up its slot meanwhile.
func (g *Gate) MatchRules(ctx context.Context, caller commit.Caller, kind pb.Kind, claim token.Claim, jwt string, slot *Slot) (f ByRule, err error) {
	source, _ := netip.ParseAddr(caller.Source)
	f.host = policy.Host{Kind: kind, Name: claim.Name, Source: source.Unmap().WithZone("")}
	accepted := false
	if err := g.commit.DB.View(ctx, func(v *state.View) (err error) {
		// An accepted key has nothing to gain, and must not fail at boot because its issuer is away.
		accepted = kind == pb.Kind_KIND_SALT && state.AcceptedKey(v.Minion(claim.Name)).GetIdentity() == fmt.Sprintf("%x", sha256.Sum256(claim.PublicKey))
		f.policy, err = g.Policy(v)
		return err
	}); err != nil || accepted {
		return f, err
	}
	if jwt != "" {
		slot.Release()
		if f.host.Identity, err = g.verifier.Verify(ctx, f.policy.Issuers, jwt, identity.Audiences(g.commit.DB.Trust(), claim)); err != nil {
			g.NoteAttempt(ctx, f, err)
			return f, err
		}
		if err := slot.acquire(ctx); err != nil {
			return f, err
		}
	}
	if f.fit = f.policy.Match(f.host); f.fit == nil && jwt != "" {
		g.NoteAttempt(ctx, f, errNoRule)
	}
	return f, nil
}

var errNoRule = errors.New("no rule of the policy fits")

func (f ByRule) grant(v *state.View, x Context, c Candidate) (grant, error) {
	if f.policy != x.Policy {
		return grant{}, errkind.Exhausted.Errorf("the policy changed just now; try again")
	}
	name, rule, proved := c.subject.Name, f.fit, f.host.Identity != nil
	undoes := func() error {
		return NameTaken.Wrap(errkind.Conflict.Errorf("the rule %s fits, but %q or a key of it was revoked or rejected, which no rule undoes; %s", rule.Name, name, wayBack(v, c)))
	}
	if standsRevoked(v, x, name) {
		return grant{}, undoes()
	}
	if g, held, err := f.again(v, x, c); held {
		return g, err
	}
	if c.kind == pb.Kind_KIND_SALT && barred(v.Minion(name), c.identity) {
		return grant{}, undoes()
	}
	g := grant{
		rule: rulePolicy, detail: "by the rule " + rule.Name + f.describe(), subject: c.subject, terms: &pb.Terms{PolicyRule: rule.Name},
		allows: ca.Policy{AltNames: true, AuthorizationExtensions: x.AllowAuthorizationExtensions},
		// Anyone can leave a request under a name, and that must not keep out a host that proves its right to it.
		displaces: proved, replaces: rule.May(policy.Replace),
		// Our own client shows a refusal to its user. A stock agent would hide it, so its request waits with the reason.
		holds:   !proved,
		explain: func(cause error) error { return errkind.Conflict.Errorf("the rule %s fits, but %w", rule.Name, cause) },
	}
	if rule.CertTTL > 0 {
		g.terms.CertTtl = durationpb.New(rule.CertTTL)
	}
	if c.kind == pb.Kind_KIND_SALT {
		return g, nil
	}
	written := rule.Extensions()
	for _, e := range written {
		if _, err := ca.NewExtension(e.Name(), e.Value); err != nil {
			return g, err // What a claim has put into it is too long.
		}
	}
	g.write(written)
	for _, alt := range g.added().AltNames.Besides(name).Plain() {
		if !rule.Covers(c.kind, alt) {
			return g, fmt.Errorf("its names do not cover the alt name %q; add that to them, or ask without it", alt)
		}
	}
	return g, nil
}

// again answers a host whose key holds the name already. One that proves its identity may renew that way, which Puppet 7 cannot do by itself.
func (f ByRule) again(v *state.View, x Context, c Candidate) (g grant, held bool, err error) {
	if c.kind == pb.Kind_KIND_SALT {
		held = state.AcceptedKey(v.Minion(c.subject.Name)).GetIdentity() == c.identity
		return grant{unchanged: held}, held, nil
	}
	host := v.Host(c.subject.Name)
	if state.HostState(host) != pb.State_STATE_SIGNED || !c.isKeyOf(host) {
		return g, false, nil
	}
	current, err := x509.ParseCertificate(host.GetCertificate())
	if err != nil {
		return g, true, err
	}
	if _, amended := nextSubject(v, current); f.host.Identity == nil || x.NoRenewal || !amended && !ca.RenewalDue(current, x.Trust.SignerFor(c.subject.Name), x.Now) {
		return g, true, c.checkFree(v, x.Earliest)
	}
	g, err = renewal(v, x, host, current)
	g.detail = "by the rule " + f.fit.Name + f.describe()
	return g, true, err
}

// describe completes the audit trail's "by the rule NAME".
func (f ByRule) describe() string {
	if who := f.host.Identity; who != nil && f.fit.Identity() != "" {
		return commit.Clip(fmt.Sprintf(", as %q of %s", who.Subject(), f.fit.Identity()), maxReason)
	}
	return ", from " + f.host.Source.String()
}

// PolicyText returns the policy file, which is empty if none was ever set.
func (g *Gate) PolicyText(ctx context.Context, caller commit.Caller) (string, error) {
	if err := caller.RequireFullReader(); err != nil {
		return "", err
	}
	return state.Read(ctx, g.commit.DB, func(v *state.View) string { return string(v.PolicyText()) })
}

// SetPolicy replaces the policy file if text is a sound one, and returns the one that it replaces.
func (g *Gate) SetPolicy(ctx context.Context, caller commit.Caller, text string, dryRun bool) (previous string, err error) {
	if err := caller.RequireFullAdmin(); err != nil {
		return "", err
	}
	next, err := policy.Parse([]byte(text))
	if err != nil {
		return "", errkind.Invalid.Errorf("%w; the policy stays as it was", err)
	}
	_, err = g.commit.Change(ctx, caller, func(tx *state.Tx) error {
		if previous = string(tx.PolicyText()); previous != text && !dryRun {
			tx.PutPolicy([]byte(text))
			// The log goes to frontends, so it names the file by its digest, and does not hold it.
			tx.Log(&pb.Event{Action: pb.Action_ACTION_POLICY_SET, Detail: fmt.Sprintf("SHA-256 %s (%s)", tx.PolicyDigest(), next.Summary())})
		}
		return nil
	})
	return previous, err
}
