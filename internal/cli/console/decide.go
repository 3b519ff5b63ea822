package console

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

const (
	// repeatWithin is how long the same form counts as another click of one decision.
	repeatWithin = 10 * time.Second
	// decisionTimeout allows for hundreds of signatures by a slow key.
	decisionTimeout = 5 * time.Minute
)

// lastSent is the latest form that reached the authority, or may have. Its lock lets one decision
// run at a time, so that a form that comes twice finds the first one finished.
type lastSent struct {
	sync.Mutex
	form    string
	at      time.Time
	outcome string
}

func (c *Console) decide(w http.ResponseWriter, r *http.Request) {
	// On a double click the browser drops the first request, whose decision may be on its way
	// by then. It is seen through, since the second request has to report it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), decisionTimeout)
	defer cancel()
	s, err := readSelection(r)
	v, verbErr := verbNamed(r.PostFormValue("verb"), kindsOf(s.items))
	if err = cmp.Or(err, verbErr); err != nil {
		c.leadBack(w, r, s.back, c.outcomes.put(failure("Nothing was done", s, err)))
		return
	}
	c.leadBack(w, r, s.back, c.attempt(ctx, r, v, s))
}

// leadBack sends the browser to the page that it came from, with the notice of an outcome.
func (c *Console) leadBack(w http.ResponseWriter, r *http.Request, back, outcomeID string) {
	separator := "?"
	if strings.Contains(back, "?") {
		separator = "&"
	}
	http.Redirect(w, r, c.session.path+back[len("./"):]+separator+"outcome="+outcomeID, http.StatusSeeOther) //nolint:gosec // readSelection takes only our own pages.
}

// attempt returns the id of the outcome.
func (c *Console) attempt(ctx context.Context, r *http.Request, v verb, s selection) string {
	last, form := &c.lastSent, r.PostForm.Encode()
	last.Lock()
	defer last.Unlock()
	repeated := form == last.form && time.Since(last.at) < repeatWithin

	looking, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	cards, err := c.currentCards(looking, s.items, false)
	o := outcome{at: s.items[0]}
	var batch batch
	if err == nil {
		batch, err = o.check(r, v, s.items, cards)
	}
	switch {
	case repeated && (err != nil || o.overtaken):
		return last.outcome
	case err != nil:
		return c.outcomes.put(failure("Not "+v.done, s, err))
	}
	o.send(ctx, c.admin, v, batch)
	if v.Warning != "" {
		c.addOtherKinds(ctx, &o)
	}
	o.entitle(v, s.items)
	id := c.outcomes.put(o)
	if len(batch.targets) > 0 {
		last.form, last.at, last.outcome = form, time.Now(), id
	}
	return id
}

// addOtherKinds names the Salt key that is left beside a withdrawn certificate of the same name, and the other
// way round. The authority does not, since it takes a kind as the admin's choice, and here every decision has one.
func (c *Console) addOtherKinds(ctx context.Context, o *outcome) {
	other := map[pb.Kind]pb.Kind{pb.Kind_KIND_PUPPET: pb.Kind_KIND_SALT, pb.Kind_KIND_SALT: pb.Kind_KIND_PUPPET}
	var items []item
	for _, done := range o.Done {
		items = append(items, item{name: done.Name, kind: other[done.Kind]})
	}
	if len(items) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	cards, err := c.currentCards(ctx, items, false)
	if err != nil {
		o.Message = "Whether these names still hold a certificate or a key is not known, so look at the hosts. " + sentence(err.Error())
	}
	for _, card := range cards {
		named := slices.ContainsFunc(o.Remains, func(r *pb.Remainder) bool { return r.GetName() == card.GetName() && r.GetKind() == card.GetKind() })
		if !named && slices.ContainsFunc(card.Credentials(), func(held credential) bool { return held.Trusted() && !held.GetExpired() }) {
			o.Remains = append(o.Remains, &pb.Remainder{Name: card.GetName(), Kind: card.GetKind(), Relation: pb.Relation_RELATION_NAME})
		}
	}
}

// batch is what goes to the authority.
type batch struct {
	targets []*pb.Target
	reason  int32
}

// check returns the items whose hosts still are as they were shown, and that have each approval that they need. It notes the others.
func (o *outcome) check(r *http.Request, v verb, items []item, cards []*card) (b batch, _ error) {
	if v.Warning != "" && r.PostFormValue("confirmed") != "yes" {
		return b, errkind.Invalid.Errorf("tick the box to confirm it")
	}
	reason, err := strconv.ParseInt(cmp.Or(r.PostFormValue("reason"), "0"), 10, 32)
	if err != nil {
		return b, errkind.Invalid.Errorf("choose a reason from the list")
	}
	b.reason = int32(reason)
	for i, it := range items {
		credentials, approved := cards[i].Credentials(), slices.Contains(r.PostForm["approved"], it.encode())
		shown := slices.IndexFunc(credentials, func(c credential) bool { return c.Pin() == it.pin })
		var refusal string
		switch {
		case shown < 0 || cards[i].Seen() != it.seen:
			o.overtaken, refusal = true, "It has changed since it was shown: another key has come, or it has been decided. Look at it again."
		case !v.applies(credentials[shown]):
			refusal = v.unfit
		case v.Name == admit && credentials[shown].Approval() != "" && !approved:
			refusal = fmt.Sprintf("Tick the box %q first.", credentials[shown].Approval())
		default:
			b.targets = append(b.targets, credentials[shown].target(v.Name == admit && len(items) > 1 && !approved))
			continue
		}
		o.Failed = append(o.Failed, line{Name: it.name, Kind: it.kind, Message: refusal})
	}
	return b, nil
}

type decided interface{ GetDecision() *pb.Decision }

func (o *outcome) send(ctx context.Context, admin pb.AdminServiceClient, v verb, b batch) {
	call := func(kind pb.Kind, send func(*pb.Selection) (decided, error)) {
		targets := slices.DeleteFunc(slices.Clone(b.targets), func(t *pb.Target) bool { return kind != pb.Kind_KIND_UNSPECIFIED && t.GetKind() != kind })
		if len(targets) > 0 {
			reply, err := send(&pb.Selection{Targets: targets})
			o.take(v, targets, reply.GetDecision(), err)
		}
	}
	switch v.Name {
	case admit:
		// Each request with alt names has been approved, and its pin stands for those.
		call(pb.Kind_KIND_PUPPET, func(s *pb.Selection) (decided, error) {
			return admin.Sign(ctx, &pb.SignRequest{Selection: s, AllowAltNames: true})
		})
		call(pb.Kind_KIND_SALT, func(s *pb.Selection) (decided, error) { return admin.Accept(ctx, &pb.AcceptRequest{Selection: s}) })
	default:
		call(pb.Kind_KIND_UNSPECIFIED, func(s *pb.Selection) (decided, error) {
			if v.Name == "reject" {
				return admin.Reject(ctx, &pb.RejectRequest{Selection: s})
			}
			if s.WholeMachine = true; v.Name == "clean" { // With a kind this reaches no further, but names what remains.
				return admin.Clean(ctx, &pb.CleanRequest{Selection: s})
			}
			return admin.Revoke(ctx, &pb.RevokeRequest{Selection: s, Reason: b.reason})
		})
	}
}

// outcome is what came of one form.
type outcome struct {
	Title string
	// Message is about the whole form.
	Message string
	// Done are recorded at the authority. Whether they are in force is another matter, which await asks.
	Done, Failed []line
	await        *pb.AwaitRequest
	// admitted are the authority's answers for the hosts that were let in.
	admitted []*pb.Outcome
	// Remains are what a revocation left standing that may let the same machine in.
	Remains    []*pb.Remainder
	MoreRemain bool

	// at is where the admin was.
	at item
	// overtaken says that a host had changed, unsure that the authority may have stored more than Done, and changed that it stored anything.
	overtaken, unsure, changed bool
	// unanswered says that the authority was away.
	unanswered bool
}

func failure(title string, s selection, err error) outcome {
	o := outcome{Title: title, Message: sentence(err.Error()), unanswered: errkind.Of(err) == errkind.Unavailable}
	if len(s.items) > 0 {
		o.at = s.items[0]
	}
	return o
}

// take fills in what the authority answered for some targets.
func (o *outcome) take(v verb, targets []*pb.Target, decision *pb.Decision, err error) {
	if err != nil {
		o.Message, o.unanswered = sentence(err.Error()), errkind.Of(err) == errkind.Unavailable
		if kind := errkind.Of(err); kind == errkind.Unavailable || kind == errkind.Internal {
			o.unsure, o.Message = true, o.Message+" The decision may have been stored, so look at the hosts."
		}
		for _, target := range targets {
			o.Failed = append(o.Failed, line{Name: target.GetName(), Kind: target.GetKind()})
		}
		return
	}
	for _, result := range decision.GetOutcomes() {
		o.Remains, o.MoreRemain = append(o.Remains, result.GetRemains()...), o.MoreRemain || result.GetMoreRemain()
		said := line{result.GetName(), result.GetKind(), result.GetMessage(), result.GetFingerprint(), result.GetSerial()}
		if !rpc.Succeeded(result.GetResult()) {
			o.Failed = append(o.Failed, said)
			continue
		}
		o.Done, o.changed = append(o.Done, said), o.changed || result.GetResult() == pb.Result_RESULT_CHANGED
		if v.Name == admit {
			o.admitted = append(o.admitted, result)
		}
	}
	var kinds []pb.Kind
	for _, done := range o.Done {
		kinds = append(kinds, done.Kind)
	}
	if len(kinds) > 0 {
		o.await = &pb.AwaitRequest{Revision: decision.GetRevision(), Enforcement: rpc.EnforcementOf(kinds...)}
	}
}

func (o *outcome) entitle(v verb, items []item) {
	switch {
	case o.unsure:
		o.Title = "The outcome is not known"
	case len(o.Done) == 0 && o.overtaken:
		o.Title = "Nothing was done" // It may well be signed, by someone else.
	case len(o.Done) == 0:
		o.Title = "Not " + v.done
	case !o.changed:
		o.Title = "Already " + v.done
	default:
		o.Title = strings.TrimSuffix(sentence(v.done), ".")
	}
	switch {
	case len(items) == 1:
		o.Title += ": " + display.Name(items[0].name)
	case len(o.Failed) == 0:
		o.Title += fmt.Sprintf(": all %d", len(items))
	case len(o.Done) > 0 && !o.unsure:
		o.Title += fmt.Sprintf(": %d of %d", max(0, len(items)-len(o.Failed)), len(items))
	}
}

// outcomeNotice is an outcome as it stands now. Progress is nil if nothing was recorded.
type outcomeNotice struct {
	outcome
	Progress *progress
}

// Tone is good only for what is whole, and in force everywhere.
func (n outcomeNotice) Tone() string {
	switch {
	case len(n.Done) == 0:
		return "bad"
	case n.Progress.Everywhere() && len(n.Failed)+len(n.Remains) == 0 && n.Message == "":
		return "good"
	default:
		return "warn"
	}
}
