package console

import (
	"context"
	"net/http"
	"strconv"
	"strings"
	"sync"

	"github.com/fleetpki/fleetpki/internal/errkind"
)

// outcome is what came of one decision.
type outcome struct {
	Name, Title, Message string
	Fingerprint, Serial  string
	Done                 bool
	From                 place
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

// showOutcome works while the authority is down, which may be just what it has to say.
func (c *Console) showOutcome(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), callTimeout)
	defer cancel()
	v, _ := c.newView(ctx, "outcome")
	id, err := strconv.Atoi(r.URL.Query().Get("id"))
	o, found := c.outcomes.get(id)
	if err != nil || !found {
		renderProblem(w, v, errkind.NotFound.Errorf("this outcome is no longer kept; the host's history has every decision"))
		return
	}
	v.Title, v.Content = strings.ToUpper(o.Title[:1])+o.Title[1:], o
	render(w, http.StatusOK, "outcome", v)
}
