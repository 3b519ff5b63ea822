package admission

import (
	"fmt"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/policy"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Master is the request of a Salt master's automation, such as a reactor or salt-cloud.
// A rule of the policy says for which ids that master is taken at its word.
type Master struct {
	// Frontend is the one beside the master.
	Frontend string
	// Unannounced means that nothing but a key file tells of the request.
	Unannounced bool
	// Replaces says that the id's accepted key may go, as [Gate.CheckRemoval] and the other masters have found.
	Replaces bool
}

func (f Master) grant(v *state.View, x Context, c Candidate) (grant, error) {
	id := c.subject.Name
	minion := v.Minion(id)
	if state.AcceptedKey(minion).GetIdentity() == c.identity {
		return grant{unchanged: true}, nil
	}
	rule, err := f.rule(x.Policy, id, policy.Accept)
	switch {
	case err != nil:
		return grant{}, err
	case standsRevoked(v, x, id), barred(minion, c.identity):
		return grant{}, NameTaken.Wrap(fmt.Errorf("it was revoked or rejected, which no master undoes; %s", wayBack(v, c)))
	case f.Unannounced && v.WasAccepted(id, c.identity):
		return grant{}, fmt.Errorf("this key was accepted and cleaned before, so its file may be from a restored pki_dir; if it is wanted, run `%s`", display.Shell("fleetpki", "accept", id))
	}
	return grant{rule: rulePolicy, detail: f.describe(rule), subject: c.subject, terms: &pb.Terms{PolicyRule: rule.Name}, replaces: f.Replaces}, nil
}

func (f Master) rule(p *policy.Policy, id string, right policy.Right) (*policy.Rule, error) {
	if rule := p.ForMaster(f.Frontend, id, right); rule != nil {
		return rule, nil
	}
	return nil, fmt.Errorf("no rule lets the master beside %s do that; have an admin decide, or give the policy a rule with `master: %[1]s` and `may: [%s]` whose names cover this id", f.Frontend, right)
}

func (f Master) describe(rule *policy.Rule) string {
	return "by the rule " + rule.Name + ", for the master beside " + f.Frontend
}

// CheckRemoval fails unless a master may delete or reject the keys of an id, and returns the audit trail's words for that.
// Whether the minion is alive on another master is for the caller to find out.
func (g *Gate) CheckRemoval(v *state.View, f Master, id string) (detail string, err error) {
	p, err := g.Policy(v)
	if err != nil {
		return "", err
	}
	rule, err := f.rule(p, id, policy.Delete)
	if err != nil {
		return "", err
	}
	return f.describe(rule), g.CheckDeparture(v, id)
}
