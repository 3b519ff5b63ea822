package upstream

import (
	"context"
	"fmt"
	"net/http"
	"regexp"
	"slices"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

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
