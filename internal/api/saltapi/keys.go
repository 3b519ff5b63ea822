package saltapi

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"maps"
	"mime"
	"net/http"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/acl"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// wheelJob is a call of key.*.
type wheelJob struct {
	job
	server           *Server
	jid, tag, source string
}

func (x *exchange) newWheelJob(j job) wheelJob {
	jid := upstream.NewJID()
	return wheelJob{job: j, server: x.server, jid: jid, tag: "salt/wheel/" + jid, source: x.source()}
}

// runWheel returns Salt's envelope, in which a failure is a value like any other.
func (x *exchange) runWheel(j job) lowstate.Value {
	w := x.newWheelJob(j)
	if j.call.Async {
		ctx := context.WithoutCancel(x.context())
		x.background.Add(1)
		x.server.background.Go(func() error {
			defer x.background.Done()
			_, err := w.run(ctx)
			return err
		})
		return object{"tag": w.tag, "jid": w.jid}
	}
	data, _ := w.run(x.context())
	data["_stamp"] = stamp(time.Now())
	return object{"tag": w.tag, "data": data}
}

// run returns the envelope's data, also if the call fails.
func (w wheelJob) run(ctx context.Context) (object, error) {
	a, function, login := w.server.authority, w.call.Functions[0], w.user.login
	data := object{"fun": "wheel." + function.Name, "jid": w.jid, "tag": w.tag, "user": login.GetName()}
	w.server.hub.publish(event{Tag: w.tag + "/new", Data: maps.Clone(data), Owner: login})
	caller := commit.User(login, w.source)
	if !w.mayReinstate {
		caller = caller.WithoutReinstating()
	}
	value, err := keyStore{a, caller}.run(ctx, function)
	if err != nil {
		value = w.server.explain(err)
	}
	data["return"], data["success"] = value, err == nil
	public := maps.Clone(data)
	if err == nil && returnsSecret(function) {
		public["return"] = object{}
	}
	w.server.hub.publish(event{Tag: w.tag + "/ret", Data: public, Owner: login})
	return data, err
}

// mayReinstate reports whether a call may undo revocations. A rule without limits allows that,
// as in Salt. Under limits, the user must be able to revoke each minion that the call names.
func mayReinstate(rights acl.Rights, f lowstate.Function) bool {
	if rights.MayCall(lowstate.Wheel, f.Name) {
		return true
	}
	args, err := bind(withoutStrayMatch(f), keyFunctions[f.Name].parameters)
	if err != nil {
		return false
	}
	patterns := args.minionsNamed()
	return len(patterns) > 0 && !slices.ContainsFunc(patterns, func(pattern string) bool { return !mayRevoke(rights, pattern) })
}

// mayRevoke reports whether the rules allow some call that revokes the accepted keys of a pattern's minions.
func mayRevoke(rights acl.Rights, pattern string) bool {
	for name, match := range (object{"key.reject": pattern, "key.reject_dict": object{"minions": list{pattern}}}) {
		// The values are those of rejectParameters. A limit fits only one way to pass them, so each is tried.
		for _, values := range []list{{match, true}, {match, true, false}, {match, true, true}} {
			for byPosition := range len(values) + 1 {
				call := lowstate.Function{Name: name, Args: values[:byPosition], Kwargs: object{}}
				for i := byPosition; i < len(values); i++ {
					call.Kwargs[rejectParameters[i]] = values[i]
				}
				if rights.CheckWheel(call) == nil {
					return true
				}
			}
		}
	}
	return false
}

// callKeys returns the bare value of a key.* function.
func (x *exchange) callKeys(u user, function string, arguments object) (object, error) {
	j, err := x.authorize(u, lowstate.Fields{"client": "wheel", "fun": function, "kwarg": arguments})
	if err != nil {
		return nil, err
	}
	data, err := x.newWheelJob(j).run(x.context())
	value, _ := data["return"].(object)
	return value, err
}

func (x *exchange) showKeys() error {
	function, arguments := "key.list_all", object{}
	if x.rest != "" {
		function, arguments["match"] = "key.finger", x.rest
	}
	keys, err := x.callKeys(x.user, function, arguments)
	if err != nil {
		return err
	}
	return x.reply(http.StatusOK, object{"return": keys})
}

func (x *exchange) sendNewKey() error {
	fields, err := x.oneObject()
	if err != nil {
		return err
	}
	u, err := x.verify(credentialsIn(fields))
	if err != nil {
		return err
	}
	id := fields.Text("mid")
	if id == "" {
		return statusErrorf(http.StatusBadRequest, `give the minion's id as "mid"`)
	}
	arguments := object{"id_": id}
	for _, name := range []string{"keysize", "force"} {
		if value, given := fields[name]; given {
			arguments[name] = value
		}
	}
	pair, err := x.callKeys(u, "key.gen_accept", arguments)
	if err != nil {
		return err
	}
	// The wheel's way to say that the id is taken is an empty value.
	if len(pair) == 0 {
		return errkind.Conflict.Errorf("%q already has an accepted key, so no new one was made; to replace it and cut off the minion that holds it, add force=true", id)
	}
	archive, err := tarOf(pair)
	if err != nil {
		return err
	}
	x.writer.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": "saltkeys-" + id + ".tar"}))
	x.send(http.StatusOK, "application/x-tar", archive)
	return nil
}

func tarOf(pair lowstate.Fields) ([]byte, error) {
	var out bytes.Buffer
	archive := tar.NewWriter(&out)
	add := func(name string, mode int64, text string) error {
		if err := archive.WriteHeader(&tar.Header{Name: name, Mode: mode, Size: int64(len(text)), ModTime: time.Now()}); err != nil {
			return err
		}
		_, err := archive.Write([]byte(text))
		return err
	}
	err := errors.Join(add("minion.pub", 0o644, pair.Text("pub")), add("minion.pem", 0o600, pair.Text("priv")), archive.Close())
	return out.Bytes(), err
}
