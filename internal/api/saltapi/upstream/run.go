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
)

// findJobGrace covers the time for which Salt asks after silent minions once a call's timeout is over.
const findJobGrace = 20 * time.Second

// TimeoutError is a synchronous call whose result did not come. Its job may still be running.
type TimeoutError struct{ JID string }

func (e TimeoutError) Error() string {
	return fmt.Sprintf("job %s has not answered in time and may still be running; fetch its result from /jobs/%s", e.JID, e.JID)
}

// Run returns one result in Salt's shape; the batches of a local_batch are joined
// into one. It calls started with the jid before Events yields the job's events,
// and for a local call before it is sent. A local_batch has no jid of its own.
func (c *Client) Run(ctx context.Context, call lowstate.Call, started func(jid string) error) (lowstate.Value, error) {
	if len(c.servers) > 1 && listsJobs(call) {
		return c.listEverywhere(ctx, call, started)
	}
	servers, err := c.serversFor(ctx, call)
	if err != nil {
		return nil, err
	}
	var jid string
	if call.Client == lowstate.Local && call.Batch == "" {
		jid = NewJID()
		if err := started(jid); err != nil {
			return nil, err
		}
	}
	var result lowstate.Value
	err = c.onFirst(servers, func(s *server) (err error) {
		switch {
		case call.Client == lowstate.Local:
			result, err = c.runLocal(ctx, s, call, jid)
		case call.Client == lowstate.Runner && !call.Async:
			result, err = c.awaitRunner(ctx, s, call, started)
		default:
			result, err = c.runOnMaster(ctx, s, call, started)
		}
		return err
	})
	return result, err
}

func (c *Client) patience(call lowstate.Call) time.Duration {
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

// post sends calls and returns their results.
func (s *server) post(ctx context.Context, calls []map[string]lowstate.Value, once bool, limit time.Duration) ([]lowstate.Value, error) {
	body, err := json.Marshal(calls)
	if err != nil {
		return nil, err
	}
	reply, err := s.fetch(ctx, request{method: http.MethodPost, path: "/", body: body, once: once}, limit)
	if err != nil {
		return nil, err
	}
	results, ok := reply["return"].([]lowstate.Value)
	if !ok {
		return nil, s.oddReply()
	}
	return results, nil
}

func (c *Client) runLocal(ctx context.Context, s *server, call lowstate.Call, jid string) (lowstate.Value, error) {
	// Salt uses the token again while it waits for minions, so a 401 does not prove
	// that nothing ran. An empty list of calls tries the session beforehand instead.
	if !call.Async {
		if _, err := s.post(ctx, []map[string]lowstate.Value{}, false, loginTimeout); err != nil {
			return nil, notSentError{err}
		}
	}
	low := call.Encode()
	if jid != "" {
		low["jid"] = jid
	}
	results, err := s.post(ctx, []map[string]lowstate.Value{low}, !call.Async, c.patience(call))
	switch {
	case err == nil && call.Batch != "":
		return join(results), nil
	case err == nil && len(results) == 1:
		return results[0], nil
	case err == nil:
		return nil, s.oddReply()
	case notSent(err) || errkind.Of(err) == errkind.Invalid:
		return nil, err
	case jid == "":
		return nil, fmt.Errorf("%w; some batches may have run, see /jobs", err)
	case !call.Async && (errors.Is(err, context.DeadlineExceeded) || hasStatus(err, http.StatusGatewayTimeout)):
		return nil, errkind.Unavailable.Wrap(TimeoutError{jid})
	}
	return nil, fmt.Errorf("%w; if the job has started, it is at /jobs/%s", err, jid)
}

func join(objects []lowstate.Value) map[string]lowstate.Value {
	joined := map[string]lowstate.Value{}
	for _, value := range objects {
		object, _ := value.(map[string]lowstate.Value)
		maps.Copy(joined, object)
	}
	return joined
}

// runOnMaster runs a wheel call or starts a runner. The master chooses their jids.
func (c *Client) runOnMaster(ctx context.Context, s *server, call lowstate.Call, started func(jid string) error) (map[string]lowstate.Value, error) {
	defer c.unnamed.add()()
	results, err := s.post(ctx, []map[string]lowstate.Value{call.Encode()}, false, c.patience(call))
	if err != nil {
		return nil, err
	}
	result := join(results)
	tag, _ := result["tag"].(string)
	jid := JobOf(tag)
	if jid == "" {
		return nil, s.oddReply()
	}
	if err := started(jid); err != nil {
		return nil, fmt.Errorf("job %s has started, but its owner could not be recorded: %w", jid, err)
	}
	return result, nil
}

// awaitRunner starts a runner in the background and waits on the bus for its return.
// Salt's own synchronous client does the same, but keeps the jid to itself on a timeout.
func (c *Client) awaitRunner(ctx context.Context, s *server, call lowstate.Call, started func(jid string) error) (lowstate.Value, error) {
	listening, stop := context.WithCancel(ctx)
	defer stop()
	bus, err := s.listen(listening)
	if err != nil {
		return nil, notSentError{err}
	}
	defer bus.close()
	background := call
	background.Async, background.Timeout, background.FullReturn = true, 0, false
	job, err := c.runOnMaster(ctx, s, background, started)
	if err != nil {
		return nil, err
	}
	tag, _ := job["tag"].(string)
	defer time.AfterFunc(c.patience(call), stop).Stop()
	for {
		event, err := bus.next()
		switch {
		case err != nil:
			return nil, errkind.Unavailable.Wrap(TimeoutError{JobOf(tag)})
		case event.tag != tag+"/ret":
		case call.FullReturn:
			return map[string]lowstate.Value{"tag": event.tag, "data": event.data}, nil
		default:
			return event.data["return"], nil
		}
	}
}
