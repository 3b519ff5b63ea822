package events

import (
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/acl"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
)

// audience reports whether rules could fetch what an event holds.
type audience func(acl.Rights) bool

func mayCall(client lowstate.Client, anyOf ...string) audience {
	return func(rights acl.Rights) bool {
		return slices.ContainsFunc(anyOf, func(function string) bool { return rights.MayCall(client, function) })
	}
}

var (
	readsBus   = mayCall(lowstate.Runner, "state.event")
	listsKeys  = mayCall(lowstate.Wheel, "key.list_all", "key.list", "key.name_match", "key.finger", "key.print")
	printsKeys = mayCall(lowstate.Wheel, "key.print")
	listsJobs  = mayCall(lowstate.Runner, "jobs.list_jobs")
	looksUpJob = mayCall(lowstate.Runner, "jobs.list_job", "jobs.lookup_jid", "jobs.print_job")
)

// readsJobs needs the listing too: a look-up alone reaches only the jobs whose jid one was told.
func readsJobs(rights acl.Rights) bool { return listsJobs(rights) && looksUpJob(rights) }

func audienceOf(tag string, data map[string]lowstate.Value) audience {
	switch {
	case tag == keyTag, tag == certTag:
		return listsKeys
	case tag == authTag:
		return printsKeys
	case strings.HasPrefix(tag, "salt/wheel/"):
		function, _ := data["fun"].(string)
		if name, ok := strings.CutPrefix(function, "wheel."); ok {
			return mayCall(lowstate.Wheel, name)
		}
	case upstream.JobOf(tag) != "", tag == upstream.HookTag, strings.HasPrefix(tag, upstream.HookTag+"/"):
		// Hooks are there to start jobs, whose arguments then show what they carried.
		return readsJobs
	}
	return readsBus
}

func (m *message) isFor(login *pb.Login, rights acl.Rights) bool {
	return sameUser(m.owner, login) || m.audience(rights) || readsBus(rights)
}

func sameUser(a, b *pb.Login) bool {
	return a != nil && a.GetEauth() == b.GetEauth() && a.GetName() == b.GetName()
}
