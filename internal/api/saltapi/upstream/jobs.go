package upstream

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// Each master's job cache has only the returns that came to it, so these runners go to all.
var (
	jobLookups  = []string{"jobs.lookup_jid", "jobs.list_job", "jobs.print_job", "jobs.exit_success"}
	jobListings = []string{"jobs.list_jobs", "jobs.list_jobs_filter", "jobs.active"}
)

// notReturned is what jobs.lookup_jid with missing=True says of a minion.
const notReturned = "Minion did not return"

// plainWord is what may go into a path as a jid. Whether it is one, the master says.
var plainWord = regexp.MustCompile(`^[A-Za-z0-9][\w-]{0,63}$`)

// ReadsJobCaches reports whether a call is of a runner whose answer is merged from several masters.
func (c *Client) ReadsJobCaches(call lowstate.Call) bool {
	name := call.Functions[0].Name
	return c.Masters() > 1 && call.Client == lowstate.Runner && (slices.Contains(jobLookups, name) || slices.Contains(jobListings, name))
}

func (s *server) job(ctx context.Context, jid string) (object, error) {
	job, err := s.fetch(ctx, request{method: http.MethodGet, path: "/jobs/" + jid}, replyTimeout)
	if err == nil && (firstOf(job, "info") == nil || firstOf(job, "return") == nil) {
		return nil, s.oddReply()
	}
	return job, err
}

// Job returns the body of GET /jobs/JID for the whole fleet. It calls a job unknown only if every master says so.
func (c *Client) Job(ctx context.Context, jid string) (Result, error) {
	if !plainWord.MatchString(jid) {
		return Result{}, errkind.Invalid.Errorf("%.40q is not a jid, which has 20 digits", jid)
	}
	result, jobs, causes := c.gather(ctx, func(s *server) (object, error) { return s.job(ctx, jid) })
	var merged lowstate.Value = object{}
	var returns lowstate.Value = object{}
	for _, job := range jobs {
		merged, returns = merge(merged, firstOf(job, "info")), merge(returns, firstOf(job, "return"))
	}
	record := lowstate.Fields(merged.(object))
	if len(causes) > 0 && (len(jobs) == 0 || record["Error"] != nil) {
		return result, errkind.Unavailable.Errorf("job %s could not be looked up on every master: %s", jid, joined(causes))
	}
	result.JID, result.Value = jid, object{"info": list{merged}, "return": list{returns}}
	if family, _, _ := strings.Cut(record.Text("Function"), "."); family != string(lowstate.Runner) && family != string(lowstate.Wheel) {
		result.Answered = slices.Sorted(maps.Keys(returns.(object)))
		result.Target = &lowstate.Call{Target: record.Text("Target"), TargetType: record.Text("Target-type")}
		if result.Target.TargetType == "list" {
			result.Target.IDs, _ = lowstate.Texts(record["Target"])
		}
	}
	return result, nil
}

// gather asks every master that is ready, and returns the answers and the failures in the order of the URLs.
func (c *Client) gather(ctx context.Context, ask func(*server) (object, error)) (result Result, answers []object, causes []error) {
	type reply struct {
		answer object
		err    error
	}
	for i, r := range onEach(c.servers, func(s *server) (r reply) {
		if r.err = c.ready(ctx, s); r.err == nil {
			r.answer, r.err = ask(s)
		}
		return r
	}) {
		if r.err != nil {
			result.lacks(c.servers[i], r.err)
			causes = append(causes, r.err)
		} else {
			answers = append(answers, r.answer)
		}
	}
	return result, answers, causes
}

// readJobCaches runs one of Salt's runners for jobs on every master, and merges what they return.
func (c *Client) readJobCaches(ctx context.Context, call lowstate.Call, started func(jid string) error) (Result, error) {
	var refusal atomic.Pointer[object]
	result, answers, causes := c.gather(ctx, func(s *server) (object, error) {
		data, err := c.awaitRunner(ctx, s, call, started)
		// Salt reports a runner's failure as text, which may be a traceback.
		if _, failed := data["return"].(string); failed {
			refusal.Store(&data)
			err = fmt.Errorf("%s failed on the master at %s; read its log", call.Functions[0].Name, s.url)
		}
		return data, err
	})
	if data := refusal.Load(); len(answers) == 0 && data != nil {
		return Result{Value: RunnerValue(call, *data)}, nil
	} else if len(answers) == 0 {
		return result, errkind.Unavailable.Errorf("no master's job cache could be read: %s", joined(causes))
	}
	data := answers[0]
	for _, other := range answers[1:] {
		data["return"] = merge(data["return"], other["return"])
	}
	result.Value = RunnerValue(call, data)
	function := call.Functions[0]
	if len(causes) == 0 || !slices.Contains(jobLookups, function.Name) {
		return result, nil
	}
	// Only the job's record tells whether the other masters could have more.
	argument := function.Kwargs["jid"]
	if len(function.Args) > 0 {
		argument = function.Args[0]
	}
	job, err := c.Job(ctx, fmt.Sprint(argument))
	result.JID, result.Target = job.JID, job.Target
	if len(job.Unreachable) >= len(causes) {
		result.Answered = job.Answered
	}
	return result, err
}

// merge joins what two job caches say of the same thing. Where they differ, a fact beats the lack of one.
func merge(a, b lowstate.Value) lowstate.Value {
	switch a := a.(type) {
	case object:
		if b, ok := b.(object); ok {
			return mergeObjects(a, b)
		}
	case list:
		if b, ok := b.(list); ok {
			return union(a, b)
		}
	}
	if a == notReturned || a == false && b == true {
		return b
	}
	return a
}

func mergeObjects(a, b object) object {
	isUnknownJob := func(record object) bool { return record["Error"] != nil && record["StartTime"] != nil }
	// jobs.lookup_jid wraps the returns if one of them names an outputter, as those of states do.
	isWrapped := func(returns object) bool {
		return len(returns) == 2 && returns["outputter"] != nil && returns["data"] != nil
	}
	switch {
	case isUnknownJob(a) && b["Function"] != nil:
		return b
	case isUnknownJob(b) && a["Function"] != nil:
		return a
	case isWrapped(a) && !isWrapped(b):
		b = object{"data": b}
	case isWrapped(b) && !isWrapped(a):
		a = object{"data": a}
	}
	merged := maps.Clone(b)
	for key, value := range a {
		if other, both := b[key]; both {
			value = merge(value, other)
		}
		merged[key] = value
	}
	return merged
}

// union returns a, followed by the items of b that a lacks.
func union(a, b list) list {
	key := func(item lowstate.Value) string {
		text, _ := json.Marshal(item) // It was decoded from JSON.
		return string(text)
	}
	has := make(map[string]bool, len(a))
	for _, item := range a {
		has[key(item)] = true
	}
	return append(slices.Clip(a), slices.DeleteFunc(slices.Clone(b), func(item lowstate.Value) bool { return has[key(item)] })...)
}
