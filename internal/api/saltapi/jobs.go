package saltapi

import (
	"cmp"
	"net/http"
	"net/url"
	"strings"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
)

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
	u, err := x.sessionUser()
	if err != nil {
		return err
	}
	return x.answer(x.runAs(u, lowstate.Fields{"client": "local", "fun": "grains.items", "tgt": cmp.Or(x.rest, "*")}))
}

func (x *exchange) startJobs() error {
	u, err := x.sessionUser()
	if err != nil {
		return err
	}
	all, err := x.fields()
	if err != nil {
		return err
	}
	for _, fields := range all {
		fields["client"] = "local_async"
	}
	results, err := x.runAs(u, all...)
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
	return x.reply(http.StatusAccepted, body)
}

func (x *exchange) showJobs() error {
	u, err := x.sessionUser()
	if err != nil {
		return err
	}
	if x.rest == "" {
		return x.answer(x.runAs(u, lowstate.Fields{"client": "runner", "fun": "jobs.list_jobs"}))
	}
	if err := x.mayReadJob(u, x.rest); err != nil {
		return err
	}
	body, err := x.upstream.Job(x.context(), x.rest)
	if err != nil {
		return err
	}
	record, _ := body.(object)
	if err := x.showOwners(record["info"], x.rest, recordDepth); err != nil {
		return err
	}
	return x.reply(http.StatusOK, body)
}

// mayReadJob lets users read their own jobs, since a timeout sends them there, and others by the rule for the runner.
func (x *exchange) mayReadJob(u user, jid string) error {
	owner, err := x.server.authority.JobOwner(x.context(), jid)
	if err != nil {
		return err
	}
	if x.upstream != nil && owner != nil && owner.GetEauth() == u.login.GetEauth() && owner.GetName() == u.login.GetName() {
		return nil
	}
	_, err = x.authorize(u, lowstate.Fields{"client": "runner", "fun": "jobs.list_job", "jid": jid})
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
			return x.showOwner(record, cmp.Or(record.Text("jid"), record.Text("JID"), filedUnder))
		}
		for key, item := range value {
			if err := x.showOwners(item, key, depth-1); err != nil {
				return err
			}
		}
	}
	return nil
}

func (x *exchange) showOwner(record lowstate.Fields, jid string) error {
	owner, err := x.server.authority.JobOwner(x.context(), jid)
	if owner != nil {
		record["User"] = owner.GetName()
	}
	return err
}
