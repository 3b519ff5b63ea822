package console

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

// verb is a decision that the console takes.
type verb struct {
	Name, Label, done string
	// Warning is set for one that cannot be undone, and so needs a tick.
	Warning string
	applies func(credential) bool
	// unfit says why it does not apply to a card.
	unfit string
}

const admit = "admit"

var verbs = []verb{
	{Name: admit, Label: "Sign and accept", done: "signed and accepted", applies: credential.Waits, unfit: "It does not wait."},
	{Name: "reject", Label: "Reject", done: "rejected", applies: credential.Waits, unfit: "It does not wait."},
	{
		Name: "revoke", Label: "Revoke", done: "revoked", applies: credential.Trusted, unfit: "It is neither signed nor accepted.",
		Warning: "Every Puppet certificate of these names is revoked for good, and every master is told to cut these Salt keys off. What a name has of the other kind stays, unless that is listed too.",
	},
	{
		Name: "clean", Label: "Clean", done: "cleaned", applies: func(credential) bool { return true }, unfit: "It holds nothing now.",
		Warning: "These are revoked and removed, and their names are free again: any host can then ask for one, also where the name was revoked.",
	},
}

// verbNamed returns a verb in the words that fit some kinds.
func verbNamed(name string, kinds []pb.Kind) (verb, error) {
	i := slices.IndexFunc(verbs, func(v verb) bool { return v.Name == name })
	if i < 0 {
		return verb{}, errkind.Invalid.Errorf("%q is no decision; use the buttons of the page", name)
	}
	v := verbs[i]
	if name == admit && !slices.Contains(kinds, pb.Kind_KIND_SALT) {
		v.Label, v.done = "Sign", "signed"
	} else if name == admit && !slices.Contains(kinds, pb.Kind_KIND_PUPPET) {
		v.Label, v.done = "Accept", "accepted"
	}
	return v, nil
}

func kindsOf(items []item) (kinds []pb.Kind) {
	for _, it := range items {
		kinds = append(kinds, it.kind)
	}
	return kinds
}

// selection is what an admin has ticked, and on which page.
type selection struct {
	items []item
	back  string
}

// readSelection takes only one of our own lists as the page to go back to.
func readSelection(r *http.Request) (s selection, err error) {
	s.back = "./"
	if back, err := url.Parse(r.PostFormValue("back")); err == nil && slices.Contains([]string{"./", "./hosts", "./host"}, back.Path) {
		s.back = address(back.Path[1:], back.Query())
	}
	if s.items, err = readItems(r.PostForm["item"]); err == nil && len(s.items) == 0 {
		err = errkind.Invalid.Errorf("nothing is selected; tick the boxes of those that you want to decide on")
	}
	return s, err
}

func (c *Console) selectItems(w http.ResponseWriter, r *http.Request) {
	s, err := readSelection(r)
	if err != nil {
		c.leadBack(w, r, s.back, c.outcomes.put(failure("Nothing to review", s, err)))
		return
	}
	http.Redirect(w, r, c.session.path+with("./review", "id", c.selections.put(s), "verb", r.PostFormValue("verb"))[2:], http.StatusSeeOther)
}

// proposal is a credential that a review offers to decide on.
type proposal struct {
	credential
	// Tick is what the admin must approve first, and Caveat why the authority would refuse it otherwise.
	Tick, Caveat string
}

// line is one name with what there is to say of it.
type line struct {
	Name    string
	Kind    pb.Kind
	Message string
	// These are set for one that was decided.
	Fingerprint, Serial string
}

type reviewPage struct {
	Verb verb
	// Verbs are those that apply to some of the selection.
	Verbs     []verb
	Proposals []*proposal
	LeftOut   []line
	Back      string
}

func (p reviewPage) Ticks() (n int) {
	for _, proposal := range p.Proposals {
		if proposal.Tick != "" {
			n++
		}
	}
	return n
}

// review shows a selection as it is now. The decision is bound to this page, and not to the one on which it was made.
func (c *Console) review(ctx context.Context, query url.Values, v *view) error {
	s, found := c.selections.get(query.Get("id"))
	switch {
	case !v.Desk.Decides:
		return errkind.Forbidden.Errorf("a viewer decides nothing; ask an admin")
	case !found:
		return errkind.NotFound.Errorf("this selection is no longer kept; make it again")
	}
	cards, err := c.currentCards(ctx, s.items, true)
	if err != nil {
		return err
	}
	page := reviewPage{Back: s.back}
	for _, verb := range verbs {
		if proposals, _ := propose(verb, s.items, cards); len(proposals) > 0 {
			verb, _ = verbNamed(verb.Name, proposedKinds(proposals))
			page.Verbs = append(page.Verbs, verb)
		}
	}
	name := query.Get("verb")
	if name == "" {
		name = append(page.Verbs, verbs[0])[0].Name
	}
	if page.Verb, err = verbNamed(name, nil); err != nil {
		return err
	}
	page.Proposals, page.LeftOut = propose(page.Verb, s.items, cards)
	if page.Verb, _ = verbNamed(name, proposedKinds(page.Proposals)); name == admit {
		err = c.askForApprovals(ctx, page.Proposals)
	}
	v.Title, v.Content = "Review", page
	return err
}

func proposedKinds(proposals []*proposal) (kinds []pb.Kind) {
	for _, p := range proposals {
		kinds = append(kinds, p.GetKind())
	}
	return kinds
}

// propose returns what a verb would decide among some items, each of which has its card.
func propose(v verb, items []item, cards []*card) (proposals []*proposal, leftOut []line) {
	var keys []string
	chosen, reasons := map[string][]credential{}, map[string]line{}
	for i, card := range cards {
		key, reason := card.Key(), "It has gone, or another has taken its place."
		if _, known := reasons[key]; !known {
			keys = append(keys, key)
		}
		for _, held := range card.Credentials() {
			if items[i].pin != "" && items[i].pin != held.Pin() {
				continue
			}
			if reason = v.unfit; v.applies(held) && !slices.ContainsFunc(chosen[key], func(c credential) bool { return c.Pin() == held.Pin() }) {
				chosen[key] = append(chosen[key], held)
			}
		}
		reasons[key] = line{Name: card.GetName(), Kind: card.GetKind(), Message: reason}
	}
	for _, key := range keys {
		left := reasons[key]
		if v.Name == admit && len(chosen[key]) > 1 {
			chosen[key], left.Message = nil, "Several keys claim this id. Select only the one that is the minion's."
		}
		if len(chosen[key]) == 0 {
			leftOut = append(leftOut, left)
		}
		for _, held := range chosen[key] {
			proposals = append(proposals, &proposal{credential: held})
		}
	}
	return proposals, leftOut
}

// askForApprovals marks what is not let in along with the rest. Besides alt names and rivals that is
// whatever `sign --all` would pass over, such as a reserved name or a protected extension.
func (c *Console) askForApprovals(ctx context.Context, proposals []*proposal) error {
	trial := &pb.Selection{DryRun: true}
	for _, p := range proposals {
		if p.Tick = p.Approval(); p.GetKind() == pb.Kind_KIND_PUPPET {
			trial.Targets = append(trial.Targets, p.target(true))
		}
	}
	if len(trial.GetTargets()) == 0 {
		return nil
	}
	reply, err := c.admin.Sign(ctx, &pb.SignRequest{Selection: trial, AllowAltNames: true})
	for _, o := range reply.GetDecision().GetOutcomes() {
		i := slices.IndexFunc(proposals, func(p *proposal) bool { return p.GetName() == o.GetName() && p.GetKind() == pb.Kind_KIND_PUPPET })
		if i >= 0 && !rpc.Succeeded(o.GetResult()) {
			proposals[i].Tick, proposals[i].Caveat = "Approve this request as it is", "Without approval it is refused: "+withoutSigning(o.GetMessage())+"."
		}
	}
	return err
}

// target pins a decision, so that the authority checks it again as it commits. unseen is for one among many that the admin has not approved by itself.
func (c credential) target(unseen bool) *pb.Target {
	return &pb.Target{Name: c.GetName(), Kind: c.GetKind(), Fingerprint: cmp.Or(c.GetIdentity(), c.GetFingerprint()), Matched: unseen}
}
