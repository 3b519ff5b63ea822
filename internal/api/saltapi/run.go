package saltapi

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"strings"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// job is a call that its user may make.
type job struct {
	user user
	call lowstate.Call
	// empty means that the target matches no minion.
	empty bool
	// mayReinstate lets a key function undo a revocation.
	mayReinstate bool
	// census is set for a runner of the module manage that the authority answers.
	census *census
}

func (x *exchange) runWithSession() error {
	all, err := x.fields()
	if err != nil {
		return err
	}
	return x.answer(x.runInSession(all...))
}

func (x *exchange) runWithCredentials() error {
	all, err := x.fields()
	if err != nil {
		return err
	}
	verified := map[credentials]user{}
	return x.answer(x.runAll(all, func(fields lowstate.Fields) (u user, err error) {
		shown := credentialsIn(fields)
		if _, known := verified[shown]; !known {
			verified[shown], err = x.verify(shown)
		}
		return verified[shown], err
	}))
}

func (x *exchange) answer(results list, err error) error {
	if err != nil {
		return err
	}
	return x.reply(http.StatusOK, x.gaps.addTo(object{"return": results}))
}

func (x *exchange) runInSession(all ...lowstate.Fields) (list, error) {
	return x.runAll(all, func(lowstate.Fields) (user, error) { return x.user, nil })
}

// runAll runs the calls in order, but none unless all of them are allowed.
func (x *exchange) runAll(all []lowstate.Fields, userOf func(lowstate.Fields) (user, error)) (list, error) {
	jobs := make([]job, len(all))
	for i, fields := range all {
		u, err := userOf(fields)
		if err != nil {
			return nil, err
		}
		if jobs[i], err = x.authorize(u, fields); err != nil {
			return nil, err
		}
	}
	results := list{}
	for _, j := range jobs {
		result, err := x.run(j)
		if err != nil {
			return nil, partialError{err, results}
		}
		results = append(results, result)
	}
	return results, nil
}

func (x *exchange) authorize(u user, fields lowstate.Fields) (job, error) {
	call, err := fields.Call(x.account)
	if err != nil {
		return job{}, err
	}
	j := job{user: u, call: call}
	if err := x.applyRules(&j); err != nil {
		x.log("refused a salt-api call", j, "reason", err)
		return job{}, err
	}
	switch first := call.Functions[0]; {
	case !isKeyCall(call) && x.upstream == nil:
		return job{}, errkind.Invalid.Errorf("%s needs a Salt master, and this salt-api has no upstream; name one under `upstream` in its auth file", first.Name)
	case isKeyCall(call) && call.Async && returnsSecret(first):
		return job{}, errkind.Invalid.Errorf("the private key from %s goes only into the reply; call it with the client wheel, not wheel_async", first.Name)
	case isKeyCall(call):
		return j, nil
	}
	if j.census, err = x.censusOf(call); err != nil {
		return job{}, err
	}
	if call.Async && (j.census != nil || x.upstream.ReadsJobCaches(call)) {
		return job{}, errkind.Invalid.Errorf("the answer of %s for the whole fleet is in no master's job cache; call it with the client runner, not runner_async", call.Functions[0].Name)
	}
	return j, nil
}

func (x *exchange) applyRules(j *job) error {
	if err := x.server.authorizing.Acquire(x.context(), 1); err != nil {
		return err
	}
	defer x.server.authorizing.Release(1)
	if !isKeyCall(j.call) {
		accepted := func() ([]string, error) { return x.server.authority.AcceptedIDs(x.context()) }
		run, empty, err := j.user.rights.Authorize(j.call, accepted)
		if err == nil {
			j.call, j.empty = run, empty
		}
		return err
	}
	for part := range eachPattern(j.call.Functions[0]) {
		if err := j.user.rights.CheckWheel(part); err != nil {
			return err
		}
	}
	j.mayReinstate = mayReinstate(j.user.rights, j.call.Functions[0])
	return nil
}

func (x *exchange) run(j job) (lowstate.Value, error) {
	switch {
	case j.empty:
		return object{}, nil
	case isKeyCall(j.call):
		return x.runWheel(j), nil
	case j.census != nil:
		return x.runCensus(j)
	}
	result, err := x.upstream.Run(x.context(), j.call, x.recordFor(j))
	if err := x.showOwnersInResult(j, result.Value); err != nil {
		return nil, err
	}
	return result.Value, x.judge(result, err)
}

// recordFor returns a function that makes the user of j the owner of a jid.
func (x *exchange) recordFor(j job) func(jid string) error {
	return func(jid string) error {
		x.log("started a Salt job", j, "jid", jid)
		// The job runs even if its caller has hung up.
		return x.server.authority.Sessions().RecordJob(context.WithoutCancel(x.context()), jid, j.user.login)
	}
}

// log leaves out the arguments, which may be secrets.
func (x *exchange) log(message string, j job, more ...any) {
	x.server.authority.Logger().With("user", j.user.login.GetName(), "source", x.source(), "client", j.call.Client, "fun", j.call.Functions[0].Name).Info(message, more...)
}

// recordDepth is how far down a reply may hold the records of jobs.
const recordDepth = 3

func jobPath(jid string) string { return "/jobs/" + url.PathEscape(jid) }

func jobLinks(jids ...string) object {
	links := list{}
	for _, jid := range jids {
		links = append(links, object{"href": jobPath(jid)})
	}
	return object{"jobs": links}
}

func (x *exchange) showMinions() error {
	return x.answer(x.runInSession(lowstate.Fields{"client": "local", "fun": "grains.items", "tgt": cmp.Or(x.rest, "*")}))
}

func (x *exchange) startJobs() error {
	all, err := x.fields()
	if err != nil {
		return err
	}
	for _, fields := range all {
		fields["client"] = "local_async"
	}
	results, err := x.runInSession(all...)
	if err != nil {
		return err
	}
	var jids []string
	for _, result := range results {
		started, _ := result.(object)
		if jid, ok := lowstate.Text(started["jid"]); ok {
			jids = append(jids, jid)
		}
	}
	body := object{"return": results}
	if jids != nil {
		body["_links"] = jobLinks(jids...)
	}
	return x.reply(http.StatusAccepted, x.gaps.addTo(body))
}

func (x *exchange) showJobs() error {
	if x.rest == "" {
		return x.answer(x.runInSession(lowstate.Fields{"client": "runner", "fun": "jobs.list_jobs"}))
	}
	if err := x.mayReadJob(x.rest); err != nil {
		return err
	}
	result, err := x.upstream.Job(x.context(), x.rest)
	body, _ := result.Value.(object)
	if err := x.showOwners(body["info"], x.rest, recordDepth); err != nil {
		return err
	}
	if err := x.judge(result, err); err != nil {
		return err
	}
	return x.reply(http.StatusOK, x.gaps.addTo(body))
}

// mayReadJob lets users read their own jobs, since a timeout sends them there, and others by the rule for the runner.
func (x *exchange) mayReadJob(jid string) error {
	owner, err := x.server.authority.Sessions().JobOwner(x.context(), jid)
	if err != nil {
		return err
	}
	if x.upstream != nil && sameUser(owner, x.user.login) {
		return nil
	}
	_, err = x.authorize(x.user, lowstate.Fields{"client": "runner", "fun": "jobs.list_job", "jid": jid})
	return err
}

// showOwnersInResult puts our users' names where the master has the service account's.
func (x *exchange) showOwnersInResult(j job, result lowstate.Value) error {
	if j.call.Client == lowstate.Local || j.call.Async {
		return nil
	}
	if j.call.Client == lowstate.Wheel || j.call.FullReturn {
		envelope, _ := result.(object)
		if data, ok := envelope["data"].(object); ok {
			data["user"], result = j.user.login.GetName(), data["return"]
		}
	}
	if !strings.HasPrefix(j.call.Functions[0].Name, "jobs.") {
		return nil
	}
	return x.showOwners(result, "", recordDepth)
}

// showOwners finds the records of jobs in value. One that does not name its jid is filed under it.
func (x *exchange) showOwners(value lowstate.Value, filedUnder string, depth int) error {
	if depth == 0 {
		return nil
	}
	switch value := value.(type) {
	case list:
		for _, item := range value {
			if err := x.showOwners(item, filedUnder, depth-1); err != nil {
				return err
			}
		}
	case object:
		if record := lowstate.Fields(value); record["User"] != nil {
			owner, err := x.server.authority.Sessions().JobOwner(x.context(), cmp.Or(record.Text("jid"), record.Text("JID"), filedUnder))
			if owner != nil {
				record["User"] = owner.GetName()
			}
			return err
		}
		for key, item := range value {
			if err := x.showOwners(item, key, depth-1); err != nil {
				return err
			}
		}
	}
	return nil
}
