package saltapi

import (
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/acl"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	manageUp, manageDown, manageStatus = "manage.up", "manage.down", "manage.status"

	removeKeys, gatherTimeout = "removekeys", "gather_job_timeout"
)

// censusParameters are in Salt's order.
var censusParameters = map[string][]string{
	manageUp:     {"tgt", "tgt_type", "timeout", gatherTimeout},
	manageDown:   {removeKeys, "tgt", "tgt_type", "timeout", gatherTimeout},
	manageStatus: {"output", "tgt", "tgt_type", "timeout", gatherTimeout},
}

// census is a call of a runner that tells which minions are up. A master
// would call those of the other masters down, so the authority pings the fleet itself.
type census struct {
	ping          lowstate.Call
	gatherTimeout int
	removeKeys    bool
}

// censusOf returns nil for a call that a master can answer.
func (x *exchange) censusOf(call lowstate.Call) (c *census, err error) {
	function := call.Functions[0]
	parameters, known := censusParameters[function.Name]
	oneMaster := x.upstream.Masters() == 1
	// Only the first argument of manage.down, or its keyword, can remove keys.
	if mayRemove := function.Name == manageDown && (len(function.Args) > 0 || function.Kwargs[removeKeys] != nil); !known || call.Client != lowstate.Runner || oneMaster && !mayRemove {
		return nil, nil
	}
	args, err := bind(function, parameters)
	if err != nil {
		return nil, err
	}
	c = &census{}
	if c.removeKeys, err = args.flag(removeKeys); err != nil {
		return nil, err
	}
	if args[gatherTimeout] != nil {
		if c.gatherTimeout, err = strconv.Atoi(lowstate.Fields(args).Text(gatherTimeout)); err != nil || c.gatherTimeout < 0 {
			return nil, errkind.Invalid.Errorf("%q must be a whole number of seconds", gatherTimeout)
		}
	}
	ping := lowstate.Fields{"client": "local", "fun": "test.ping", "tgt": args["tgt"], "tgt_type": args["tgt_type"], "timeout": args["timeout"]}
	if ping["tgt"] == nil {
		ping["tgt"] = "*"
	}
	c.ping, err = ping.Call(x.account)
	return c, err
}

// runCensus answers in the shape of Salt's runner, and fires its events.
func (x *exchange) runCensus(j job) (lowstate.Value, error) {
	name, jid := j.call.Functions[0].Name, upstream.NewJID()
	data := object{"fun": "runner." + name, "jid": jid, "user": j.user.login.GetName()}
	x.server.hub.publish(event{Tag: "salt/run/" + jid + "/new", Data: data, Owner: j.user.login})
	value, err := x.takeCensus(j, name)
	if err != nil {
		value = x.server.explain(err)
	}
	data["return"], data["success"], data["_stamp"] = value, err == nil, stamp(time.Now())
	x.server.hub.publish(event{Tag: "salt/run/" + jid + "/ret", Data: data, Owner: j.user.login})
	return upstream.RunnerValue(j.call, data), err
}

func (x *exchange) takeCensus(j job, name string) (lowstate.Value, error) {
	result, err := x.upstream.Ping(x.context(), j.census.ping, j.census.gatherTimeout, x.recordFor(j))
	// An id that no master has a key for is neither up nor down.
	returns, _ := result.Value.(object)
	down := slices.DeleteFunc(result.Missing, func(id string) bool { return returns[id] == nil })
	up := lowstate.Values(result.Answered)
	if result.Missing = nil; len(result.Unreachable) > 0 {
		// The silent minions may be up on the master that was not reached, so no reply calls them down.
		result.Value, result.Missing = object{"up": up}, down
	}
	err = x.judge(result, err)
	if incomplete, ok := errors.AsType[incompleteError](err); ok {
		incomplete.error = errkind.Unavailable.Errorf("which minions are down is unknown while %s cannot be reached, and no key was removed; repair that, and call again", x.gaps.masters())
		err = incomplete
	}
	switch {
	case err != nil:
		return nil, err
	case name == manageUp:
		return up, nil
	case name == manageStatus:
		return object{"up": up, "down": lowstate.Values(down)}, nil
	case j.census.removeKeys && len(down) > 0:
		err = x.removeKeys(j.user, down)
	}
	return lowstate.Values(down), err
}

// removeKeys deletes the accepted keys of minions in the user's name: all of them, or none.
func (x *exchange) removeKeys(u user, ids []string) error {
	for _, id := range ids {
		if !mayDelete(u.rights, id) {
			return errkind.Forbidden.Errorf("no key was removed, since no rule allows you the wheel function key.delete for %q, which is down; narrow tgt, or leave out removekeys", id)
		}
	}
	masters, err := x.server.authority.SaltMasters().List(x.context(), commit.User(u.login, x.source()))
	if err != nil {
		return err
	}
	if known, asked := len(masters.GetMasters()), x.upstream.Masters(); known > asked {
		return errkind.Conflict.Errorf("no key was removed, since the fleet has %d Salt masters and only %d were asked; list each one's salt-api in `upstream.urls`, or delete the keys with key.delete", known, asked)
	}
	remove := lowstate.Function{Name: "key.delete_dict", Kwargs: object{matchParameter: object{"minions": lowstate.Values(ids)}}}
	_, err = x.newWheelJob(job{user: u, call: lowstate.Call{Client: lowstate.Wheel, Functions: []lowstate.Function{remove}}}).run(x.context())
	return err
}

// mayDelete reports whether the rules allow some call that deletes a minion's key. A limit fits only one way to pass it.
func mayDelete(rights acl.Rights, id string) bool {
	for name, match := range (object{"key.delete": patternOf(id), "key.delete_dict": object{"minions": list{id}}}) {
		if rights.CheckWheel(lowstate.Function{Name: name, Args: list{match}}) == nil ||
			rights.CheckWheel(lowstate.Function{Name: name, Kwargs: object{matchParameter: match}}) == nil {
			return true
		}
	}
	return false
}
