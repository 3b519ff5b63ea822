package upstream

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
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

// ping sends an empty list of calls, which runs nothing but needs TLS and a session.
func (s *server) ping(ctx context.Context) error {
	_, err := s.post(ctx, []map[string]lowstate.Value{}, false, loginTimeout)
	return err
}

func (c *Client) runLocal(ctx context.Context, s *server, call lowstate.Call, jid string) (lowstate.Value, error) {
	// Salt uses the session token again while it waits for minions, so a 401 does not prove
	// that nothing ran. A ping tries the session beforehand instead.
	if !call.Async {
		if err := s.ping(ctx); err != nil {
			return nil, notSentError{err}
		}
	}
	low := call.Encode()
	if jid != "" {
		low["jid"] = jid
	}
	results, err := s.post(ctx, []map[string]lowstate.Value{low}, !call.Async, c.timeoutOf(call))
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
	results, err := s.post(ctx, []map[string]lowstate.Value{call.Encode()}, false, c.timeoutOf(call))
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
	defer time.AfterFunc(c.timeoutOf(call), stop).Stop()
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

// Each master has a job cache of its own, so these runners cannot go to just any.
var (
	jobLookups  = []string{"jobs.lookup_jid", "jobs.list_job", "jobs.print_job", "jobs.exit_success"}
	jobListings = []string{"jobs.list_jobs", "jobs.active"}
)

// plainWord is what may go into a path as a jid. Whether it is one, the master says.
var plainWord = regexp.MustCompile(`^[A-Za-z0-9][\w-]{0,63}$`)

// Job returns the body of GET /jobs/JID from the server that ran the job.
func (c *Client) Job(ctx context.Context, jid string) (lowstate.Value, error) {
	if !plainWord.MatchString(jid) {
		return nil, errkind.Invalid.Errorf("%.40q is not a jid, which has 20 digits", jid)
	}
	_, job, err := c.findJob(ctx, jid)
	return job, err
}

// findJob calls a job unknown only if every server says so. It then returns the last answer.
func (c *Client) findJob(ctx context.Context, jid string) (s *server, job map[string]lowstate.Value, failure error) {
	for _, s = range c.inOrder() {
		var err error
		job, err = s.fetch(ctx, request{method: http.MethodGet, path: "/jobs/" + jid}, replyTimeout)
		info := firstOf(job, "info")
		switch {
		case err != nil:
			failure = err
		case info == nil:
			failure = s.oddReply()
		case info["Error"] == nil:
			return s, job, nil
		}
	}
	if failure != nil {
		return nil, nil, fmt.Errorf("job %s could not be looked up on every master: %w", jid, failure)
	}
	return s, job, nil
}

// serversFor returns the servers that can answer a call, in the order to try them.
func (c *Client) serversFor(ctx context.Context, call lowstate.Call) ([]*server, error) {
	if len(c.servers) == 1 || !isRunner(call, jobLookups) {
		return c.inOrder(), nil
	}
	function := call.Functions[0]
	argument := function.Kwargs["jid"]
	if len(function.Args) > 0 {
		argument = function.Args[0]
	}
	jid := fmt.Sprint(argument)
	if !plainWord.MatchString(jid) {
		return c.inOrder(), nil
	}
	s, _, err := c.findJob(ctx, jid)
	return []*server{s}, err
}

func isRunner(call lowstate.Call, names []string) bool {
	return call.Client == lowstate.Runner && len(call.Functions) == 1 && slices.Contains(names, call.Functions[0].Name)
}

func listsJobs(call lowstate.Call) bool {
	return isRunner(call, jobListings) && !call.Async && !call.FullReturn
}

// listEverywhere joins the listings of all servers that can be reached.
func (c *Client) listEverywhere(ctx context.Context, call lowstate.Call, started func(jid string) error) (lowstate.Value, error) {
	var listings []lowstate.Value
	var unreached error
	for _, s := range c.servers {
		listing, err := c.awaitRunner(ctx, s, call, started)
		if notSent(err) {
			c.log.Warn("a listing of jobs lacks those of one upstream", "error", err)
			unreached = err
			continue
		}
		if _, isObject := listing.(map[string]lowstate.Value); !isObject {
			return listing, err // Salt reports a runner's failure as text.
		}
		listings = append(listings, listing)
	}
	if len(listings) == 0 {
		return nil, unreached
	}
	return join(listings), nil
}
