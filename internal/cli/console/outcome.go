package console

import (
	"context"
	"net/http"
	"strconv"
	"strings"
	"sync"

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

// outcomes keeps the latest, so that reloading a page repeats no decision.
type outcomes struct {
	mu     sync.Mutex
	latest [100]outcome
	added  int
}

func (o *outcomes) add(next outcome) (id int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.latest[o.added%len(o.latest)] = next
	o.added++
	return o.added - 1
}

func (o *outcomes) get(id int) (outcome, bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if id >= o.added || id < max(0, o.added-len(o.latest)) {
		return outcome{}, false
	}
	return o.latest[id%len(o.latest)], true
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
	o, found := c.outcomes.get(id)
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
