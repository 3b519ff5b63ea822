package upstream

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// published is the outcome of one job.
type published struct {
	Result
	// lostTrack means that a master failed after it was sent the job, which silent minions may still be running.
	lostTrack bool
	// disputed has the silent minions that some master did not expect to answer, each with the masters that did.
	disputed map[string][]*server
	// answeredOn has the master to which each minion returned.
	answeredOn map[string]*server
}

// publish sends a local call, with more fields for Salt's client, to every master under one jid.
func (c *Client) publish(ctx context.Context, call lowstate.Call, more object, started func(jid string) error) (published, error) {
	// All masters are tried before any is sent the job, for two reasons. A minion remembers only its latest
	// jids, so the copies must come close together. And Salt uses the session token again while it
	// waits for minions, so that a later 401 does not prove that nothing ran.
	failures := map[*server]error{}
	waiting := map[*server]bool{}
	for i, err := range onEach(c.servers, func(s *server) error { return c.ready(ctx, s) }) {
		if err != nil {
			failures[c.servers[i]] = err
		} else {
			waiting[c.servers[i]] = false
		}
	}
	t := &tally{
		jid: NewJID(), changed: make(chan struct{}, 1), waiting: waiting, failures: failures,
		expected: map[string]bool{}, returns: object{}, silentOn: map[string][]*server{}, answeredOn: map[string]*server{},
	}
	if len(waiting) == 0 {
		return c.outcome(t, call)
	}
	if err := started(t.jid); err != nil {
		return published{}, err
	}
	low := call.Encode()
	maps.Copy(low, more)
	if low["jid"] = t.jid; !call.Async {
		low["full_return"] = true
		if len(c.servers) > 1 {
			c.tallies.Store(t.jid, t)
			defer c.tallies.Delete(t.jid)
		}
	}
	// A caller who hangs up must not leave the job on some masters only.
	sending, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(loginTimeout, stop) })()
	t.mu.Lock()
	defer t.mu.Unlock()
	for s := range t.waiting {
		go func() {
			reply, err := s.whileAlive(sending, func(ctx context.Context) (object, error) { return s.post(ctx, low, !call.Async, c.timeoutOf(call)) })
			t.take(s, call.Async, reply, err)
		}()
	}
	for !t.isSettled(call.Async) {
		t.mu.Unlock()
		<-t.changed
		t.mu.Lock()
	}
	return c.outcome(t, call)
}

// outcome sums up a settled tally.
func (c *Client) outcome(t *tally, call lowstate.Call) (job published, err error) {
	job.JID, job.Target = t.jid, &call
	var causes []error
	late := false
	for _, s := range c.servers {
		if cause := t.failures[s]; cause != nil {
			job.lacks(s, cause)
			causes = append(causes, cause)
			job.lostTrack = job.lostTrack || !notSent(cause) && errkind.Of(cause) != errkind.Invalid
			late = late || !call.Async && (errors.Is(cause, context.DeadlineExceeded) || hasStatus(cause, http.StatusGatewayTimeout)) && !notSent(cause)
		}
	}
	if call.Async {
		job.Value = startedJob(t)
	} else {
		job.Answered, job.Missing = slices.Sorted(maps.Keys(t.returns)), t.silent()
		job.Value = returnsOf(t.returns, job.Missing, call.FullReturn)
		job.disputed, job.answeredOn = map[string][]*server{}, maps.Clone(t.answeredOn)
		for _, id := range job.Missing {
			if len(t.silentOn[id]) < t.replies {
				job.disputed[id] = slices.Clone(t.silentOn[id])
			}
		}
	}
	// Salt says nothing of a listed id that has no key.
	for _, id := range call.IDs {
		if !t.expected[id] && len(causes) == 0 {
			job.Missing = append(job.Missing, id)
		}
	}
	allFailed := len(causes) == len(c.servers)
	switch {
	case late && (allFailed || len(job.Missing) > 0):
		return job, errkind.Unavailable.Wrap(TimeoutError{t.jid})
	case !allFailed:
		return job, nil
	case job.lostTrack:
		return job, errkind.Unavailable.Errorf("%s; if the job has started, it is at /jobs/%s", joined(causes), t.jid)
	case !slices.ContainsFunc(causes, notSent):
		return job, causes[0] // Every master calls it invalid.
	}
	return job, nothingRan(causes)
}

// startedJob is Salt's answer to local_async, which is empty if the target matches no minion.
func startedJob(t *tally) object {
	if !t.matched {
		return object{}
	}
	return object{"jid": t.jid, "minions": lowstate.Values(slices.Sorted(maps.Keys(t.expected)))}
}

// returnsOf is Salt's answer to local, in which a minion that did not answer is false.
func returnsOf(returns object, silent []string, inFull bool) object {
	all := maps.Clone(returns)
	for id, value := range all {
		full, _ := value.(object)
		if bare, has := full["ret"]; has && !inFull {
			all[id] = bare
		}
	}
	for _, id := range silent {
		all[id] = false
	}
	return all
}

// runLocal runs a local or local_async call.
func (c *Client) runLocal(ctx context.Context, call lowstate.Call, started func(jid string) error) (Result, error) {
	job, err := c.publish(ctx, call, nil, started)
	if err == nil && !job.lostTrack {
		_ = c.dropBystanders(ctx, &job.Result, job.disputed, nil, started) // If it fails, they stay missing.
	}
	return job.Result, err
}

// Ping tells which minions of a call's target are up, and calls none missing that answers by its id. If gatherTimeout is not zero, it is Salt's gather_job_timeout.
func (c *Client) Ping(ctx context.Context, call lowstate.Call, gatherTimeout int, started func(jid string) error) (Result, error) {
	more := object{}
	if gatherTimeout != 0 {
		more["gather_job_timeout"] = gatherTimeout
	}
	job, err := c.publish(ctx, pingOf(call), more, started)
	if err == nil {
		suspects := map[string][]*server{}
		for _, id := range job.Missing {
			suspects[id] = nil
		}
		err = c.dropBystanders(ctx, &job.Result, suspects, more, started)
	}
	return job.Result, err
}

func pingOf(call lowstate.Call) lowstate.Call {
	return lowstate.Call{
		Client: lowstate.Local, Functions: []lowstate.Function{{Name: "test.ping"}},
		Target: call.Target, TargetType: call.TargetType, IDs: call.IDs, Timeout: call.Timeout,
	}
}

// dropBystanders takes those suspects out of a result that were silent only because the job was not for them.
// A master expects every minion whose grains and pillar it has not cached to match a target of
// that kind, and it has none of the minions that listen to another. Such a minion answers a ping by its id.
// Each suspect comes with the masters that expected it. One that answers on such a master stays, since that has its grains.
func (c *Client) dropBystanders(ctx context.Context, result *Result, suspects map[string][]*server, more object, started func(jid string) error) error {
	if len(suspects) == 0 || slices.Contains([]string{"glob", "pcre", "list"}, result.Target.TargetType) {
		return nil
	}
	ping, err := c.publish(ctx, pingOf(lowstate.Call{TargetType: "list", IDs: slices.Sorted(maps.Keys(suspects))}), more, started)
	result.alsoLacks(ping.Unreachable)
	result.Missing = slices.DeleteFunc(result.Missing, func(id string) bool {
		own := ping.answeredOn[id]
		if own == nil || slices.Contains(suspects[id], own) {
			return false
		}
		delete(result.Value.(object), id)
		return true
	})
	return err
}
