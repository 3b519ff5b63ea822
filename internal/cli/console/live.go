package console

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"html/template"
	"net/http"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/blocklist"
)

// probeTimeout is for calls whose silence is itself something to show. It is shorter than the
// patience of static/live.js, so that a page can tell a hanging authority from a hanging console.
const probeTimeout = 4 * time.Second

// edition is a digest that changes whenever a page may have: with the log, and with the health
// of the fleet, which changes without an entry in the log.
func edition(status *pb.StatusResponse) string {
	sum := sha256.New()
	fmt.Fprintln(sum, status.GetRevision())
	for _, f := range status.GetFrontends() {
		fmt.Fprintf(sum, "%q %t %d\n", f.GetName(), f.GetConnected(), f.GetLag())
	}
	for _, f := range status.GetFindings() {
		fmt.Fprintf(sum, "%q %d %q %q\n", f.GetSubject(), f.GetLevel(), f.GetCause(), f.GetFix())
	}
	return hex.EncodeToString(sum.Sum(nil))
}

func (c *Console) status(ctx context.Context, patience time.Duration) (*pb.StatusResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	status, err := c.admin.Status(ctx, &pb.StatusRequest{Browsing: true})
	switch {
	case err != nil && ctx.Err() != nil:
		err = errkind.Unavailable.Errorf("the authority did not answer within %.0f seconds", patience.Seconds())
	case err == nil && status.GetCaller() == nil:
		err = errkind.Conflict.Errorf("the authority is of an earlier release than this console; upgrade fleetpki there")
	}
	return status, err
}

// trouble is the masthead's label for a status that failed.
func trouble(err error) string {
	switch errkind.Of(err) {
	case errkind.Unauthenticated, errkind.Forbidden:
		return "Not allowed"
	case errkind.Unavailable:
		return "No authority"
	default:
		return "No status"
	}
}

// showEdition is polled by each visible page. An answer is the page's evidence that the console
// and the authority are both alive, and tells it whether to fetch itself again. Otherwise it gets a label and the cause.
func (c *Console) showEdition(w http.ResponseWriter, r *http.Request) {
	status, err := c.status(r.Context(), probeTimeout)
	if err != nil {
		http.Error(w, trouble(err)+"\n"+sentence(err.Error()), http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", "text/plain")
	fmt.Fprint(w, edition(status))
}

// showChanged tells an open page which of its cards have changed, one digest a line.
// The page cannot tell by itself, since a card that is no longer on it may only have moved to the next.
func (c *Console) showChanged(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), callTimeout)
	defer cancel()
	items, err := readItems(r.PostForm["item"])
	var cards []*card
	if err == nil {
		cards, err = c.currentCards(ctx, items, false)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", "text/plain")
	for i, card := range cards {
		if card.Seen() != items[i].seen {
			fmt.Fprintln(w, template.HTMLEscapeString(items[i].seen))
		}
	}
}

// progress says where a decision is in force. Its answer is nil if the authority does not say.
type progress struct{ *pb.AwaitResponse }

func (p *progress) Everywhere() bool {
	return p != nil && p.AwaitResponse != nil && len(p.GetStragglers()) == 0
}

// progress is nil without a request. Until the decision is in force everywhere, it has the page fetch itself again.
func (c *Console) progress(ctx context.Context, v *view, r *pb.AwaitRequest, admitted ...*pb.Outcome) *progress {
	if r == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	p := &progress{}
	if v.Fleet != nil {
		// The first message says how things stand now.
		if stream, err := c.admin.Await(ctx, r); err == nil {
			p.AwaitResponse, _ = stream.Recv()
		}
	}
	// To let a host in is not in force where it is blocked.
	for _, s := range blocklist.Against(p.GetBlocks(), admitted...) {
		p.Stragglers = append(p.Stragglers, s)
		p.InForce = slices.DeleteFunc(p.InForce, func(name string) bool { return name == s.GetName() })
	}
	if !p.Everywhere() {
		v.Edition = ""
	}
	return p
}
