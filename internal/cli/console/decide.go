package console

import (
	"cmp"
	"context"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// repeatWithin is how long the same form counts as another click of one decision.
const repeatWithin = 10 * time.Second

var pastTense = map[string]string{"sign": "signed", "accept": "accepted", "reject": "rejected", "revoke": "revoked"}

type decided interface{ GetDecision() *pb.Decision }

// lastSent is the latest form that reached the authority, or may have. Its lock lets one decision
// run at a time, so that a form that comes twice finds the first one finished.
type lastSent struct {
	sync.Mutex
	form    string
	at      time.Time
	outcome int
}

// decide takes the name from the address, because a form's fields have their line breaks rewritten.
// The outcome gets a page of its own, so that a reload sends nothing.
func (c *Console) decide(w http.ResponseWriter, r *http.Request) {
	// On a double click the browser drops the first request, whose decision may be on its way
	// by then. It is seen through, since the second request has to report it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), callTimeout)
	defer cancel()
	http.Redirect(w, r, c.session.path+"outcome?id="+strconv.Itoa(c.attempt(ctx, r)), http.StatusSeeOther)
}

// attempt returns the id of the outcome.
func (c *Console) attempt(ctx context.Context, r *http.Request) int {
	last := &c.lastSent
	last.Lock()
	defer last.Unlock()
	verb, form := r.PostFormValue("verb"), r.URL.RawQuery+" "+r.PostForm.Encode()
	o := outcome{Name: r.URL.Query().Get("name"), From: placeOf(r.URL.Query()), Title: "Not " + cmp.Or(pastTense[verb], "done")}
	shown, err := c.review(ctx, r)
	if err != nil {
		if form == last.form && time.Since(last.at) < repeatWithin {
			return last.outcome
		}
		if errkind.Of(err) == errkind.Conflict {
			o.Title = "Nothing was done" // It may well be signed, by someone else.
		}
		o.Messages = []string{err.Error()}
		return c.keep(o)
	}
	reply, err := c.send(ctx, r, shown)
	switch kind := errkind.Of(err); {
	case err == nil:
		o.take(reply.GetDecision(), verb, shown)
	case kind == errkind.Unavailable || kind == errkind.Internal:
		o.Title, o.Messages = "The outcome is not known", []string{err.Error() + ". The decision may have been stored, so look at the host."}
	default:
		o.Messages = []string{err.Error()}
	}
	last.form, last.at, last.outcome = form, time.Now(), c.keep(o)
	return last.outcome
}

// take fills in what the authority answered.
func (o *outcome) take(decision *pb.Decision, verb string, shown credential) {
	o.await = &pb.AwaitRequest{Revision: decision.GetRevision(), Enforcement: pb.Enforcement_ENFORCEMENT_CERTIFICATES}
	if shown.GetKind() == pb.Kind_KIND_SALT {
		o.await.Enforcement = pb.Enforcement_ENFORCEMENT_SALT_KEYS
	}
	for _, result := range decision.GetOutcomes() {
		if message := result.GetMessage(); message != "" {
			o.Messages = append(o.Messages, message)
		}
		o.Remains = append(o.Remains, result.GetRemains()...)
		o.MoreRemain = o.MoreRemain || result.GetMoreRemain()
		if result.GetName() != shown.GetName() || result.GetKind() != shown.GetKind() {
			continue
		}
		o.Fingerprint, o.Serial = shown.GetFingerprint(), result.GetSerial()
		if result.GetResult() == pb.Result_RESULT_CHANGED {
			o.Recorded, o.Title = true, pastTense[verb]
		} else if result.GetResult() == pb.Result_RESULT_UNCHANGED && !o.Recorded {
			o.Recorded, o.Title = true, "Already "+pastTense[verb]
		}
	}
}

// review returns the credential that a form is about, if the host still is as
// it was shown, and the admin has approved whatever needs it.
func (c *Console) review(ctx context.Context, r *http.Request) (credential, error) {
	query, verb := r.URL.Query(), r.PostFormValue("verb")
	if err := checkQuery(query); err != nil {
		return credential{}, err
	}
	card, err := c.currentCard(ctx, query.Get("name"), kindOf(query))
	if err != nil {
		return credential{}, err
	}
	shown, found := card.find(r.PostFormValue("pin"))
	switch {
	case !found || card.Seen() != r.PostFormValue("seen"):
		return shown, errkind.Conflict.Errorf("This host has changed since it was shown: another key has come, or it has been decided. Look at it again.")
	case approved(r):
		return shown, nil
	case verb == "sign" && len(shown.GetAltNames()) > 0:
		return shown, errkind.Invalid.Errorf("The request asks for alt names. Tick the box to approve them.")
	case verb == "accept" && shown.Displaces():
		return shown, errkind.Invalid.Errorf("Another key is accepted for this id. Tick the box to replace it.")
	case verb == "revoke":
		return shown, errkind.Invalid.Errorf("Tick the box to confirm the revocation.")
	}
	return shown, nil
}

func approved(r *http.Request) bool { return r.PostFormValue("approved") == "yes" }

// send pins the decision, so that the authority checks it again as it commits.
func (c *Console) send(ctx context.Context, r *http.Request, shown credential) (decided, error) {
	selection := &pb.Selection{Targets: []*pb.Target{{Name: shown.GetName(), Kind: shown.GetKind(), Fingerprint: shown.Pin()}}}
	switch verb := r.PostFormValue("verb"); verb {
	case "sign":
		return c.admin.Sign(ctx, &pb.SignRequest{Selection: selection, AllowAltNames: approved(r)})
	case "accept":
		return c.admin.Accept(ctx, &pb.AcceptRequest{Selection: selection})
	case "reject":
		return c.admin.Reject(ctx, &pb.RejectRequest{Selection: selection})
	case "revoke":
		reason, err := strconv.ParseInt(cmp.Or(r.PostFormValue("reason"), "0"), 10, 32)
		if err != nil {
			return nil, errkind.Invalid.Errorf("Choose a reason from the list.")
		}
		selection.WholeMachine = true // With a pin this revokes no more, but names what remains.
		return c.admin.Revoke(ctx, &pb.RevokeRequest{Selection: selection, Reason: int32(reason)})
	default:
		return nil, errkind.Invalid.Errorf("%q is no decision; use the buttons of the page", verb)
	}
}

// outcome is what came of one decision.
type outcome struct {
	Name, Title         string
	Messages            []string
	Fingerprint, Serial string
	From                place
	// Recorded means that the authority has stored the decision. Whether it is in force is
	// another matter, which await asks.
	Recorded bool
	await    *pb.AwaitRequest
	// Remains are what a revocation left standing that may let the same machine in.
	Remains    []*pb.Remainder
	MoreRemain bool
}

// keptOutcomes is how many outcomes can still be shown again. Each has a page, so that a reload repeats no decision.
const keptOutcomes = 100

// keep returns the id of an outcome's page. The caller holds the lock of lastSent.
func (c *Console) keep(o outcome) (id int) {
	id = c.nextOutcome
	c.nextOutcome++
	c.outcomes.Add(id, o)
	return id
}

type outcomePage struct {
	outcome
	// Progress is nil if nothing was recorded, or if the authority did not say how far it has got.
	Progress *pb.AwaitResponse
}

func (p outcomePage) InForce() bool { return p.Progress != nil && len(p.Progress.GetStragglers()) == 0 }

// showOutcome works while the authority is down, which may be just what it has to say.
func (c *Console) showOutcome(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), probeTimeout)
	defer cancel()
	v, _ := c.newView(ctx, "outcome")
	id, err := strconv.Atoi(r.URL.Query().Get("id"))
	o, found := c.outcomes.Peek(id)
	if err != nil || !found {
		renderProblem(w, v, errkind.NotFound.Errorf("this outcome is no longer kept; the host's history has every decision"))
		return
	}
	page := outcomePage{outcome: o}
	if o.Recorded {
		// The first message says how things stand now.
		if progress, err := c.admin.Await(ctx, o.await); err == nil {
			page.Progress, _ = progress.Recv()
		}
		if !page.InForce() {
			v.Edition = "" // The page fetches itself until it is.
		}
	}
	v.Title, v.Content = strings.ToUpper(o.Title[:1])+o.Title[1:], page
	render(w, http.StatusOK, "outcome", v)
}
