package console

import (
	"context"
	"net/http"
	"strconv"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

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
