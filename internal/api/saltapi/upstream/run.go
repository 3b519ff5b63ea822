package upstream

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"time"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
)

const (
	// findJobGrace covers the time for which Salt asks after silent minions once a call's timeout is over.
	findJobGrace = 20 * time.Second
	// A runner's return is looked for in the job cache after firstLookup, and then ever less often.
	firstLookup   = 5 * time.Second
	longestLookup = time.Minute
)

type (
	object = map[string]lowstate.Value
	list   = []lowstate.Value
)

// Result is the answer to a call, and what that answer lacks.
type Result struct {
	// Value is in Salt's shape.
	Value lowstate.Value
	// JID is that of a job for minions. For a local_batch it is that of the latest batch.
	JID string
	// Answered and Missing are the minions whose return is in Value, and those whose return was waited for in vain.
	Answered, Missing []string
	// Unreachable says, by URL, why a master's part is not in Value.
	Unreachable map[string]string
	// Target is the call whose minions Value is about, or nil if it is about none.
	Target *lowstate.Call
}

func (r *Result) lacks(s *server, cause error) { r.alsoLacks(map[string]string{s.url: cause.Error()}) }

func (r *Result) alsoLacks(unreachable map[string]string) {
	if r.Unreachable == nil {
		r.Unreachable = map[string]string{}
	}
	maps.Copy(r.Unreachable, unreachable)
}

// TimeoutError is a synchronous call whose result did not come. Its job may still be running.
type TimeoutError struct{ JID string }

func (e TimeoutError) Error() string {
	return fmt.Sprintf("job %s has not answered in time and may still be running; fetch its result from /jobs/%s", e.JID, e.JID)
}

// Run makes a call. It calls started with each jid before Events yields that job's events, and for
// a local call before it is sent. The result says what is known also if there is an error.
func (c *Client) Run(ctx context.Context, call lowstate.Call, started func(jid string) error) (Result, error) {
	switch {
	case call.Batch != "":
		return c.runBatches(ctx, call, started)
	case call.Client == lowstate.Local:
		return c.runLocal(ctx, call, started)
	case c.ReadsJobCaches(call):
		return c.readJobCaches(ctx, call, started)
	}
	var result Result
	err := c.onFirst(ctx, func(s *server) (err error) {
		if call.Client != lowstate.Runner || call.Async {
			result.Value, err = c.runOnMaster(ctx, s, call, started)
			return err
		}
		data, err := c.awaitRunner(ctx, s, call, started)
		if err == nil {
			result.Value = RunnerValue(call, data)
		}
		return err
	})
	return result, err
}

// RunnerValue returns what Salt answers to a synchronous call whose runner has ended with this data.
func RunnerValue(call lowstate.Call, data object) lowstate.Value {
	if call.FullReturn {
		return object{"tag": "salt/run/" + lowstate.Fields(data).Text("jid") + "/ret", "data": data}
	}
	return data["return"]
}

func (c *Client) timeoutOf(call lowstate.Call) time.Duration {
	switch {
	case call.Async:
		return replyTimeout
	case call.Timeout == 0:
		return c.wait
	case call.Client == lowstate.Local:
		return max(c.wait, seconds(call.Timeout)+findJobGrace)
	}
	return seconds(call.Timeout)
}

// post sends one call, and returns its result if that is an object.
func (s *server) post(ctx context.Context, low object, once bool, limit time.Duration) (object, error) {
	body, err := json.Marshal(list{low})
	if err != nil {
		return nil, err
	}
	reply, err := s.fetch(ctx, request{method: http.MethodPost, path: "/", body: body, once: once}, limit)
	if err != nil {
		return nil, err
	}
	result := firstOf(reply, "return")
	if result == nil {
		return nil, s.oddReply()
	}
	return result, nil
}

// runOnMaster runs a wheel call or starts a runner. The master chooses their jids.
func (c *Client) runOnMaster(ctx context.Context, s *server, call lowstate.Call, started func(jid string) error) (object, error) {
	defer c.unnamed.add()()
	result, err := s.post(ctx, call.Encode(), false, c.timeoutOf(call))
	if err != nil {
		return nil, err
	}
	jid := JobOf(lowstate.Fields(result).Text("tag"))
	if jid == "" {
		return nil, s.oddReply()
	}
	if err := started(jid); err != nil {
		return nil, fmt.Errorf("job %s has started, but its owner could not be recorded: %w", jid, err)
	}
	return result, nil
}

// awaitRunner starts a runner in the background, and returns the data of its last event. Salt's own
// synchronous client does the same, but keeps the jid to itself on a timeout. Any event that is not
// UTF-8 ends every stream of a stock salt-api, so the return is looked for in the job cache as well.
func (c *Client) awaitRunner(ctx context.Context, s *server, call lowstate.Call, started func(jid string) error) (object, error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	first, _ := s.listen(ctx) // If it fails, hearReturn tries again.
	background := call
	background.Async, background.Timeout, background.FullReturn = true, 0, false
	job, err := c.runOnMaster(ctx, s, background, started)
	if err != nil {
		if first != nil {
			first.close()
		}
		return nil, err
	}
	jid := JobOf(lowstate.Fields(job).Text("tag"))
	defer time.AfterFunc(c.timeoutOf(call), stop).Stop()
	returned, missed := make(chan object, 2), make(chan struct{}, 1)
	go s.hearReturn(ctx, first, jid, returned, missed)
	go s.lookUpReturn(ctx, jid, returned, missed)
	data, err := s.whileAlive(ctx, func(ctx context.Context) (object, error) {
		select {
		case data := <-returned:
			return data, nil
		case <-ctx.Done():
			return nil, errkind.Unavailable.Wrap(TimeoutError{jid})
		}
	})
	if err != nil && !errors.Is(err, TimeoutError{jid}) {
		return nil, fmt.Errorf("%w; if the runner has ended, it is at /jobs/%s", err, jid)
	}
	return data, err
}

// hearReturn waits on the bus b, which may be nil, for a runner's return. It wakes missed after each gap.
func (s *server) hearReturn(ctx context.Context, b *bus, jid string, returned chan<- object, missed chan<- struct{}) {
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		if b != nil {
			e, err := b.next()
			for err == nil && e.tag != "salt/run/"+jid+"/ret" {
				e, err = b.next()
			}
			if b.close(); err == nil {
				returned <- e.data
				return
			}
		}
		if !flow.Sleep(ctx, pause) {
			return
		}
		b, _ = s.listen(ctx) // The job cache is asked either way.
		flow.Wake(missed)
	}
}

// lookUpReturn asks the job cache for a runner's return. It does so unprompted too, since a stream can stall without ending.
func (s *server) lookUpReturn(ctx context.Context, jid string, returned chan<- object, missed <-chan struct{}) {
	for pause := firstLookup; ; pause = min(2*pause, longestLookup) {
		select {
		case <-ctx.Done():
			return
		case <-missed:
		case <-time.After(pause):
		}
		job, _ := s.job(ctx, jid) // A failure leaves the call to the bus, or to the next try.
		// The one return is filed under the master's id.
		for _, value := range firstOf(job, "return") {
			if data, ok := value.(object); ok && data["jid"] == jid {
				returned <- data
				return
			}
		}
	}
}
