package upstream

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/fleetpki/fleetpki/internal/base/flow"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	// maxEventSize is well over Salt's default max_event_size of 1 MiB.
	maxEventSize = 16 << 20
	maxHeld      = 256
	// rememberedEvents bounds the search for an event that two servers both delivered.
	rememberedEvents = 8192
	firstPause       = 400 * time.Millisecond
	longestPause     = 15 * time.Second
)

type event struct {
	tag  string
	data map[string]lowstate.Value
	// after are the calls that may have caused the event, and whose jids are not known yet.
	after []<-chan struct{}
}

// bus is an open GET /events.
type bus struct {
	lines *bufio.Scanner
	token string
	close func()
}

// listen returns once the server has subscribed, which its first line shows.
func (s *server) listen(ctx context.Context) (*bus, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer time.AfterFunc(replyTimeout, cancel).Stop()
	body, token, err := s.open(ctx, request{method: http.MethodGet, path: "/events"})
	if err != nil {
		cancel()
		return nil, err
	}
	b := &bus{bufio.NewScanner(body), token, func() { cancel(); _ = body.Close() }}
	b.lines.Buffer(nil, maxEventSize)
	if !b.lines.Scan() {
		b.close()
		return nil, errkind.Unavailable.Errorf("the salt-api at %s opened no event stream; check that no proxy buffers /events", s.url)
	}
	return b, nil
}

func (b *bus) next() (event, error) {
	for b.lines.Scan() {
		text, isData := bytes.CutPrefix(b.lines.Bytes(), []byte("data:"))
		if !isData {
			continue
		}
		frame, _ := decode(text, b.token)
		tag, _ := frame["tag"].(string)
		if data, ok := frame["data"].(map[string]lowstate.Value); ok && tag != "" {
			return event{tag: tag, data: data}, nil
		}
	}
	return event{}, cmp.Or(b.lines.Err(), io.EOF)
}

// Events visits the events of every server, one at a time, and reconnects until ctx
// ends. It leaves out the hooks that this client sent. The data still holds secrets.
func (c *Client) Events(ctx context.Context, visit func(tag string, data map[string]lowstate.Value)) {
	arrived := make(chan event, maxHeld)
	var readers sync.WaitGroup
	defer readers.Wait()
	for _, s := range c.servers {
		readers.Go(func() { c.follow(ctx, s, arrived) })
	}
	seen, _ := lru.New[[2]string, bool](rememberedEvents) // It fails only for a size below 1.
	isNew := func(e event) bool {
		stamp, stamped := e.data["_stamp"].(string)
		// Every master announces a job. Only one that has other minions for it says anything new.
		if jid := JobOf(e.tag); jid != "" && (e.tag == jid || e.tag == "salt/job/"+jid+"/new" || e.tag == "salt/job/"+jid+"/publish") {
			ids, _ := lowstate.Texts(e.data["minions"])
			slices.Sort(ids)
			stamp = fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q", ids)))
		}
		repeated, _ := seen.ContainsOrAdd([2]string{e.tag, stamp}, true)
		return !stamped || !repeated
	}
	for {
		select {
		case <-ctx.Done():
			return
		case e := <-arrived:
			for _, named := range e.after {
				select {
				case <-named:
				case <-ctx.Done():
					return
				}
			}
			if !c.isEcho(e) && (len(c.servers) == 1 || isNew(e)) {
				visit(e.tag, e.data)
			}
		}
	}
}

func (c *Client) follow(ctx context.Context, s *server, arrived chan<- event) {
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		b, err := s.listen(ctx)
		if err == nil {
			c.log.Info("relaying the events of a salt-api upstream", "url", s.url)
			pause, err = firstPause, c.pass(ctx, s, b, arrived)
		}
		if ctx.Err() != nil {
			return
		}
		if pause < longestPause {
			c.log.Warn("events of a salt-api upstream are missed until it is back", "url", s.url, "error", err)
		}
		if !flow.Sleep(ctx, pause) {
			return
		}
	}
}

func (c *Client) pass(ctx context.Context, s *server, b *bus, arrived chan<- event) error {
	defer b.close()
	for {
		e, err := b.next()
		if err != nil {
			return err
		}
		if t, waits := c.tallies.Load(JobOf(e.tag)); waits {
			t.(*tally).hear(s, e)
		}
		if strings.HasPrefix(e.tag, "salt/run/") || strings.HasPrefix(e.tag, "salt/wheel/") {
			e.after = c.unnamed.now()
		}
		select {
		case arrived <- e:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// maxHold is the longest that one call holds back the events of a bus.
const maxHold = 10 * time.Second

// jobTag allows for the process id that a master with unique_jid set adds.
var jobTag = regexp.MustCompile(`^(?:salt/(?:job|run|wheel)/)?(\d{20}(?:_\d{1,10})?)(?:/|$)`)

// JobOf returns the jid of the job that an event's tag belongs to, or "".
func JobOf(tag string) string {
	if match := jobTag.FindStringSubmatch(tag); match != nil {
		return match[1]
	}
	return ""
}

// jidClock is one for the process, so that no reload or other kind of job repeats a jid.
var jidClock struct {
	sync.Mutex
	last int64
}

// NewJID makes a jid as Salt does, from the time, and never the same one twice.
func NewJID() string {
	jidClock.Lock()
	defer jidClock.Unlock()
	jidClock.last = max(jidClock.last+1, time.Now().UnixMicro())
	return strings.Replace(time.UnixMicro(jidClock.last).UTC().Format("20060102150405.000000"), ".", "", 1)
}

// unnamedJobs are the calls under way whose jid, and so whose owner, is not recorded yet. The master
// chooses the jid of a runner or wheel job, whose events can arrive before its reply does. Events
// holds them back until then, or their owner would not be shown them.
type unnamedJobs struct {
	mu    sync.Mutex
	calls map[<-chan struct{}]bool
}

func (u *unnamedJobs) add() (named func()) {
	hold, release := context.WithTimeout(context.Background(), maxHold)
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.calls == nil {
		u.calls = map[<-chan struct{}]bool{}
	}
	u.calls[hold.Done()] = true
	return func() {
		release()
		u.mu.Lock()
		defer u.mu.Unlock()
		delete(u.calls, hold.Done())
	}
}

// now returns a channel for each call, which closes once it is named or has taken too long.
func (u *unnamedJobs) now() []<-chan struct{} {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Collect(maps.Keys(u.calls))
}
