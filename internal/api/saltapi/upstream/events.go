package upstream

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	// maxEventSize is well over Salt's default max_event_size of 1 MiB.
	maxEventSize = 16 << 20
	maxHeld      = 256
	// rememberedEvents bounds the search for an event that two URLs of one master both delivered.
	rememberedEvents = 4096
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
	var seen recent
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
			if !c.isEcho(e) && (len(c.servers) == 1 || seen.isNew(e)) {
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
			pause, err = firstPause, c.pass(ctx, b, arrived)
		}
		if ctx.Err() != nil {
			return
		}
		if pause < longestPause {
			c.log.Warn("events of a salt-api upstream are missed until it is back", "url", s.url, "error", err)
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
	}
}

func (c *Client) pass(ctx context.Context, b *bus, arrived chan<- event) error {
	defer b.close()
	for {
		e, err := b.next()
		if err != nil {
			return err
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

// recent knows the latest events by tag and time.
type recent struct{ newer, older map[[2]string]bool }

func (r *recent) isNew(e event) bool {
	stamp, stamped := e.data["_stamp"].(string)
	key := [2]string{e.tag, stamp}
	if stamped && (r.newer[key] || r.older[key]) {
		return false
	}
	if r.newer == nil || len(r.newer) == rememberedEvents {
		r.newer, r.older = map[[2]string]bool{}, r.newer
	}
	r.newer[key] = true
	return true
}
