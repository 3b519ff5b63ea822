package upstream

import (
	"slices"
	"sync"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/flow"
)

// tally collects what the masters say of one job, in their replies and on their buses.
//
// The replies alone give the whole result. But each master waits for every minion whose key it has, also
// for those that listen to another, which takes 15 seconds. The events let a call end before that.
type tally struct {
	jid     string
	changed chan struct{}

	mu sync.Mutex
	// waiting has the servers that have not replied, and says whether each has told its minions.
	waiting  map[*server]bool
	failures map[*server]error
	expected map[string]bool
	// returns are in the form of Salt's full_return.
	returns object
	// replies counts the masters that have replied, and silentOn has those of them that waited in vain for a minion.
	replies  int
	silentOn map[string][]*server
	// answeredOn has the master to which each minion returned.
	answeredOn map[string]*server
	// matched means that some master has started a local_async job.
	matched bool
}

func (t *tally) update(change func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	change()
	flow.Wake(t.changed)
}

func (t *tally) expect(minions lowstate.Value) {
	ids, _ := lowstate.Texts(minions)
	for _, id := range ids {
		t.expected[id] = true
	}
}

// hear takes an event of the job.
func (t *tally) hear(s *server, e event) {
	id := lowstate.Fields(e.data).Text("id")
	value, isReturn := e.data["return"]
	t.update(func() {
		switch _, waits := t.waiting[s]; {
		case waits && e.tag == "salt/job/"+t.jid+"/new":
			t.expect(e.data["minions"])
			// A master does not know the minions of its syndics beforehand.
			t.waiting[s] = !s.hasSyndics.Load()
		case isReturn && e.tag == "salt/job/"+t.jid+"/ret/"+id:
			full := object{"ret": value}
			for _, field := range []string{"out", "retcode", "jid"} {
				if e.data[field] != nil {
					full[field] = e.data[field]
				}
			}
			t.returns[id], t.answeredOn[id] = full, s
		}
	})
}

// take takes a master's reply.
func (t *tally) take(s *server, async bool, reply object, err error) {
	t.update(func() {
		delete(t.waiting, s)
		switch {
		case err != nil:
			t.failures[s] = err
		case async:
			t.expect(reply["minions"])
			t.matched = t.matched || reply["jid"] != nil
		default:
			t.replies++
			for id, full := range reply {
				// Under full_return, a bare false is Salt's word for a minion that did not answer.
				if t.expected[id] = true; full != false {
					t.returns[id], t.answeredOn[id] = full, s
				} else {
					t.silentOn[id] = append(t.silentOn[id], s)
				}
			}
		}
	})
}

// isSettled reports whether more waiting would add nothing. The caller holds the lock.
func (t *tally) isSettled(async bool) bool {
	if len(t.waiting) == 0 {
		return true
	}
	for _, told := range t.waiting {
		if async || !told {
			return false
		}
	}
	return len(t.returns) >= len(t.expected) && len(t.silent()) == 0
}

func (t *tally) silent() (ids []string) {
	for id := range t.expected {
		if _, answered := t.returns[id]; !answered {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return ids
}
