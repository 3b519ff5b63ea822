package saltapi

import (
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/acl"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// maxReason keeps a status line well below what proxies and clients take.
const maxReason = 600

// gaps are what the results of one request lack. Its reply names them beside "return".
type gaps struct {
	missing     []string
	unreachable map[string]string
	// jid is that of the last job. pepper shows only the status line, and its user must not take that job for one that never ran.
	jid string
}

func (g *gaps) addTo(body object) object {
	if len(g.missing) > 0 {
		body["missing"] = lowstate.Values(g.minions())
	}
	if len(g.unreachable) > 0 {
		causes := object{}
		for url, cause := range g.unreachable {
			causes[url] = cause
		}
		body["unreachable"] = causes
	}
	return body
}

func (g *gaps) minions() []string { return slices.Compact(slices.Sorted(slices.Values(g.missing))) }

func (g *gaps) masters() string { return strings.Join(slices.Sorted(maps.Keys(g.unreachable)), ", ") }

// reason is the gaps in one line of ASCII.
func (g *gaps) reason() string {
	text := "Incomplete"
	if g.jid != "" {
		text += ", but job " + g.jid + " has started: look it up before you repeat it"
	}
	if len(g.unreachable) > 0 {
		text += "; masters not reached: " + g.masters()
	}
	if len(g.missing) > 0 {
		text += "; no answer from: " + strings.Join(g.minions(), ", ")
	}
	text = strings.Trim(strconv.QuoteToASCII(text), `"`)
	if len(text) > maxReason {
		return text[:maxReason] + "..."
	}
	return text
}

// incompleteError is a job that some masters have taken, while minions that it is for may be on the others.
type incompleteError struct {
	error
	jid     string
	partial lowstate.Value
}

func (e incompleteError) Unwrap() error { return e.error }

// judge notes the gaps of an upstream's answer, and returns an error unless it holds for the whole fleet.
// With a master unreachable, it holds only if every accepted minion that the target could match has answered.
func (x *exchange) judge(result upstream.Result, err error) error {
	x.gaps.missing, x.gaps.jid = append(x.gaps.missing, result.Missing...), result.JID
	if x.gaps.unreachable == nil {
		x.gaps.unreachable = map[string]string{}
	}
	maps.Copy(x.gaps.unreachable, result.Unreachable)
	if stopped, ok := errors.AsType[upstream.StoppedError](err); ok {
		return incompleteError{errkind.Unavailable.Wrap(stopped), result.JID, result.Value}
	}
	if err != nil || result.Target == nil {
		return err
	}
	if len(result.Unreachable) == 0 {
		x.noteUnasked(result)
		return nil
	}
	ids, exact := x.reach(*result.Target)
	answered := slices.Sorted(slices.Values(result.Answered))
	left := slices.DeleteFunc(slices.Clone(ids), func(id string) bool {
		_, found := slices.BinarySearch(answered, id)
		return found
	})
	if len(ids) > 0 && len(left)+len(result.Missing) == 0 {
		return nil
	}
	// With --salt-keys, no master that answered may know of these.
	if exact && !result.Target.Async {
		x.gaps.missing = append(x.gaps.missing, left...)
	}
	return incompleteError{errkind.Unavailable.Errorf(
		"the result lacks the minions of %s, which could not be reached; the other masters have taken the job, so repair that and then target only the minions that have no return in %s",
		x.gaps.masters(), jobPath(result.JID)), result.JID, result.Value}
}

// noteUnasked names the accepted minions that a synchronous job was for, and that no master expected.
// With --salt-keys, that is so if a minion's master is not among the upstreams, or if it has none.
func (x *exchange) noteUnasked(result upstream.Result) {
	call := *result.Target
	// The upstream names the ids of a list itself.
	if call.Client != lowstate.Local || call.Async || call.TargetType == "list" {
		return
	}
	returns, _ := result.Value.(object)
	if ids, exact := x.reach(call); exact {
		for _, id := range ids {
			if _, expected := returns[id]; !expected {
				x.gaps.missing = append(x.gaps.missing, id)
			}
		}
	}
}

// reach is [acl.Reach] over the accepted keys. It returns none if they cannot be read, which proves no result whole.
func (x *exchange) reach(call lowstate.Call) (ids []string, exact bool) {
	if x.server.authorizing.Acquire(x.context(), 1) != nil {
		return nil, false
	}
	defer x.server.authorizing.Release(1)
	accepted, err := x.server.authority.AcceptedIDs(x.context())
	if err != nil {
		return nil, false
	}
	return acl.Reach(call, accepted)
}
