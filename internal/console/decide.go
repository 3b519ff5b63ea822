package console

import (
	"cmp"
	"context"
	"net/http"
	"strconv"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/errkind"
)

var pastTense = map[string]string{"sign": "signed", "accept": "accepted", "reject": "rejected", "revoke": "revoked"}

type decided interface{ GetDecision() *pb.Decision }

// decide takes the name from the address, because a form's fields have their line breaks rewritten.
// The outcome gets a page of its own, where the second half of a double click finds no button.
func (c *Console) decide(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), callTimeout)
	defer cancel()
	id := c.outcomes.add(c.attempt(ctx, r))
	http.Redirect(w, r, c.session.path+"outcome?id="+strconv.Itoa(id), http.StatusSeeOther)
}

func (c *Console) attempt(ctx context.Context, r *http.Request) outcome {
	verb := r.PostFormValue("verb")
	o := outcome{Name: r.URL.Query().Get("name"), From: placeOf(r.URL.Query()), Title: "Not " + cmp.Or(pastTense[verb], "done")}
	shown, err := c.review(ctx, r)
	if err != nil {
		o.Message = err.Error()
		return o
	}
	reply, err := c.send(ctx, r, shown)
	if err != nil {
		o.Message = err.Error()
		if kind := errkind.Of(err); kind == errkind.Unavailable || kind == errkind.Internal {
			o.Title, o.Message = "The outcome is not known", o.Message+". The decision may have been stored, so look at the host."
		}
		return o
	}
	for _, result := range reply.GetDecision().GetOutcomes() {
		o.Message, o.Fingerprint, o.Serial = result.GetMessage(), shown.GetFingerprint(), result.GetSerial()
		if result.GetResult() == pb.Result_RESULT_CHANGED {
			o.Done, o.Title = true, pastTense[verb]
		} else if result.GetResult() == pb.Result_RESULT_UNCHANGED {
			o.Done, o.Title = true, "Already "+pastTense[verb]
		}
	}
	return o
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
		return c.admin.Revoke(ctx, &pb.RevokeRequest{Selection: selection, Reason: int32(reason)})
	default:
		return nil, errkind.Invalid.Errorf("%q is no decision; use the buttons of the page", verb)
	}
}
