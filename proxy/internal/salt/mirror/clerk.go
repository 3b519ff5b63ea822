package mirror

import (
	"context"
	"os"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/salt/saltwire"
	"github.com/fleetpki/fleetpki/keystore"
)

const (
	// gather lets the event that tells of a change arrive, and changes that come together share a call.
	gather = 100 * time.Millisecond
	// admitTimeout is short, since the master lets that minion in meanwhile.
	admitTimeout = 10 * time.Second
	// eventDelay is how long a busy master may take to pass an event on. It must not exceed the mirror's calm.
	eventDelay = time.Second
	// An event speaks for a change within eventLife. salt-cloud removes keys only once all its machines are destroyed.
	eventLife, cloudEventLife = 5 * time.Second, 10 * time.Minute
)

// clerk turns what others do to the decided key files into requests to the authority. Stock salt-key,
// salt-cloud and the master's autosign_grains_dir have no other hook. Such a change stays while the
// authority decides, and is undone like any drift if it refuses or cannot be asked.
//
// A wiped or restored pki_dir must not be taken for a request. Salt tells of its own deletions on its
// event bus. Without an event, only a single file that was seen to go counts as one.
type clerk struct {
	mirror *Mirror
	calls  sync.WaitGroup
	// announced has until when an event speaks for each change.
	announced *lru.Cache[announcement, time.Time]

	mu      sync.Mutex
	tickets map[string]*ticket
	// vanished has the accepted files that were seen to go, whether or not they have come back.
	vanished map[string]vanishing
	// wiped is when files last vanished in bulk.
	wiped time.Time
	// dirTime is the time on the directory of accepted keys, as last seen.
	dirTime time.Time
}

type vanishing struct {
	at time.Time
	// foreign is set once it is clear that the mirror did not remove the file itself.
	foreign bool
}

type announcement struct {
	id      string
	removal bool
}

// ticket is one change on its way through the authority.
type ticket struct {
	request *pb.KeyRequest
	// replaces means that an accepted key would go, which takes a roll call.
	replaces bool
	opened   time.Time
	sent     bool
	// closed is when the answer came. Unless there is a refusal, the log has the decision by revision.
	closed   time.Time
	refusal  string
	revision uint64
}

func (t *ticket) isRemoval() bool { return t.request.GetAction() != pb.KeyAction_KEY_ACTION_ACCEPT }

func newClerk(m *Mirror) *clerk {
	announced, _ := lru.New[announcement, time.Time](maxQueued) // It fails only for a size below one.
	return &clerk{mirror: m, announced: announced, tickets: map[string]*ticket{}, vanished: map[string]vanishing{}}
}

// Hear notes what an event on the master's bus says was done to a key on purpose.
func (m *Mirror) Hear(event saltwire.Event) {
	for _, told := range []struct {
		announcement
		life time.Duration
	}{{announcement{event.Accepted, false}, eventLife}, {announcement{event.Removed, true}, eventLife}, {announcement{event.Destroyed, true}, cloudEventLife}} {
		if told.id != "" {
			m.clerk.announced.Add(told.announcement, time.Now().Add(told.life))
		}
	}
}

func (c *clerk) isAnnounced(id string, removal bool, at time.Time) bool {
	until, _ := c.announced.Peek(announcement{id, removal})
	return at.Before(until)
}

// noteVanished is for an accepted key's file, or with an empty id, for a whole directory.
func (c *clerk) noteVanished(id string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if id == "" || len(c.vanished) == maxQueued {
		c.wiped = time.Now()
		return
	}
	c.vanished[id] = vanishing{at: time.Now()}
}

// request returns what the files of an id ask for, or nil. Nothing waits that
// stands in the way of a decision, and nothing is asked about a key that was rejected or blocked.
func (p *plan) request() *pb.KeyRequest {
	if p.had != p.want || p.begun != (entry{}) || p.want.state == keystore.Rejected || p.blocked {
		return nil
	}
	accepted, rejected := p.file(keystore.Accepted), p.file(keystore.Rejected)
	held, _ := p.claims.Accepted()
	switch text, local := p.acceptedLocally(); {
	case local && rejected == nil:
		return &pb.KeyRequest{Action: pb.KeyAction_KEY_ACTION_ACCEPT, Id: p.id, PublicKey: text}
	case local || p.want.state != keystore.Accepted:
		return nil
	case accepted == nil && rejected == nil:
		return &pb.KeyRequest{Action: pb.KeyAction_KEY_ACTION_DELETE, Id: p.id, PublicKey: held.Text}
	// A file that is being moved may be read in both places.
	case rejected != nil && digest(rejected.text) == p.want.digest:
		return &pb.KeyRequest{Action: pb.KeyAction_KEY_ACTION_REJECT, Id: p.id, PublicKey: held.Text}
	default:
		return nil
	}
}

// hold returns errUnfinished while the files of a plan are to stay as they are.
func (c *clerk) hold(p *plan) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if v, seen := c.vanished[p.id]; seen && p.had == p.want && p.want.state == keystore.Accepted {
		c.vanished[p.id] = vanishing{at: v.at, foreign: true}
	} else {
		delete(c.vanished, p.id)
	}
	if p.had == p.want && p.want.state == keystore.Rejected && !p.blocked {
		p.refusal = "it is revoked or rejected, which only an admin undoes, with `fleetpki clean`"
	}
	request, t := p.request(), c.tickets[p.id]
	switch {
	case request == nil:
		p.granted = t != nil && t.sent && t.refusal == "" && p.had != p.want
	case t == nil:
		// What changed while the frontend was stopped may as well have been lost or restored.
		if len(c.tickets) == maxQueued || !c.mirror.Ready() {
			return nil
		}
		c.tickets[p.id] = &ticket{request: request, replaces: p.want != (entry{}), opened: time.Now()}
		return errUnfinished
	case !t.sent:
		t.request = request // It may have changed, as when a file is moved in two steps.
		return errUnfinished
	case t.closed.IsZero(), t.refusal == "" && p.revision < t.revision && time.Since(t.closed) < admitTimeout:
		return errUnfinished
	default:
		p.refusal = t.refusal
	}
	delete(c.tickets, p.id)
	return nil
}

// dispatch sends the requests that are due, and reports whether others are yet to be.
func (c *clerk) dispatch(ctx context.Context) (more bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now, patience := time.Now(), c.mirror.timing.calm
	calm := true
	for _, v := range c.vanished {
		calm = calm && now.Sub(v.at) >= patience
	}
	if c.wasRestored() || c.isBulk() {
		c.wiped = now
	}
	due := map[time.Duration][]*ticket{}
	for id, t := range c.tickets {
		if t.sent {
			continue
		}
		_, seen := c.vanished[id]
		wiped := t.opened.Sub(c.wiped) < 5*patience
		t.request.Unannounced = !c.isAnnounced(id, t.isRemoval(), t.opened)
		switch silent := t.request.GetUnannounced() && t.replaces; {
		case now.Sub(t.opened) < gather, silent && now.Sub(t.opened) < eventDelay, silent && !wiped && (!calm || now.Sub(t.opened) < patience):
			more = true
		case silent && wiped:
			c.close(t, "key files vanished in bulk, or a backup was put back, which is not taken for a request", 0)
		case silent && t.isRemoval() && !seen:
			c.close(t, "nobody saw it go, so that is not taken for a request", 0)
		case t.replaces:
			t.sent, due[requestTimeout] = true, append(due[requestTimeout], t)
		default:
			t.sent, due[admitTimeout] = true, append(due[admitTimeout], t)
		}
	}
	for timeout, tickets := range due {
		c.calls.Go(func() { c.send(ctx, tickets, timeout) })
	}
	if calm && !more {
		clear(c.vanished)
	}
	return more || len(c.vanished) > 0
}

// wasRestored reports whether the time on the directory has gone back since the last call. rsync, tar
// and cp leave it so when they put a backup back, however few files that removes.
func (c *clerk) wasRestored() bool {
	info, err := os.Stat(c.mirror.opts.Master.keys.Dir(keystore.Accepted))
	if err != nil {
		return true
	}
	last := c.dirTime
	c.dirTime = info.ModTime()
	return c.dirTime.Before(last)
}

// isBulk reports whether several files have vanished with no event.
func (c *clerk) isBulk() bool {
	silent := 0
	for id, v := range c.vanished {
		if v.foreign && time.Since(v.at) > eventDelay && !c.isAnnounced(id, true, v.at) {
			silent++
		}
	}
	return silent > 1
}

func (c *clerk) send(ctx context.Context, tickets []*ticket, timeout time.Duration) {
	requests := make([]*pb.KeyRequest, len(tickets))
	for i, t := range tickets {
		requests[i] = t.request
	}
	results, revision, err := c.mirror.ask(ctx, requests, timeout)
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, t := range tickets {
		if i < len(results) {
			c.close(t, results[i].GetRefusal(), revision)
		} else {
			c.close(t, "the authority could not be asked: "+err.Error(), 0)
		}
	}
}

func (c *clerk) close(t *ticket, refusal string, revision uint64) {
	t.sent, t.closed, t.refusal, t.revision = true, time.Now(), refusal, revision
	c.mirror.decided.add(t.request.GetId())
}
