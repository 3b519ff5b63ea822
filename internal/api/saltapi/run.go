package saltapi

import (
	"context"
	"net/http"
	"sync"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/wheel"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// job is a call that its user may make.
type job struct {
	user user
	call lowstate.Call
	// empty means that the target matches no minion.
	empty bool
}

func (x *exchange) runAsSession() error {
	u, err := x.sessionUser()
	if err != nil {
		return err
	}
	all, err := x.fields()
	if err != nil {
		return err
	}
	return x.answer(x.runAs(u, all...))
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
	return x.reply(http.StatusOK, object{"return": results})
}

func (x *exchange) runAs(u user, all ...lowstate.Fields) (list, error) {
	return x.runAll(all, func(lowstate.Fields) (user, error) { return u, nil })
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
	case !wheel.Handles(call) && x.upstream == nil:
		return job{}, errkind.Invalid.Errorf("%s needs a Salt master, and this salt-api has no upstream; name one under `upstream` in its auth file", first.Name)
	case wheel.Handles(call) && call.Async && wheel.ReturnsSecret(first):
		return job{}, errkind.Invalid.Errorf("the private key from %s goes only into the reply; call it with the client wheel, not wheel_async", first.Name)
	}
	return j, nil
}

func (x *exchange) applyRules(j *job) error {
	if err := x.server.authorizing.Acquire(x.context(), 1); err != nil {
		return err
	}
	defer x.server.authorizing.Release(1)
	accepted := sync.OnceValues(func() ([]string, error) { return x.server.authority.AcceptedIDs(x.context()) })
	if !wheel.Handles(j.call) {
		run, empty, err := j.user.rights.Authorize(j.call, accepted)
		if err == nil {
			j.call, j.empty = run, empty
		}
		return err
	}
	for part := range wheel.Parts(j.call.Functions[0]) {
		if _, _, err := j.user.rights.Authorize(lowstate.Call{Client: lowstate.Wheel, Functions: []lowstate.Function{part}}, accepted); err != nil {
			return err
		}
	}
	return nil
}

func (x *exchange) run(j job) (lowstate.Value, error) {
	switch {
	case j.empty:
		return object{}, nil
	case wheel.Handles(j.call):
		return x.runWheel(j), nil
	}
	result, err := x.upstream.Run(x.context(), j.call, func(jid string) error {
		x.log("started a Salt job", j, "jid", jid)
		// The job runs even if its caller has hung up.
		return x.server.authority.RecordJob(context.WithoutCancel(x.context()), jid, j.user.login)
	})
	if err != nil {
		return nil, err
	}
	return result, x.showOwnersInResult(j, result)
}

// log leaves out the arguments, which may be secrets.
func (x *exchange) log(message string, j job, more ...any) {
	x.server.authority.Logger().With("user", j.user.login.GetName(), "source", x.source(), "client", j.call.Client, "fun", j.call.Functions[0].Name).Info(message, more...)
}
