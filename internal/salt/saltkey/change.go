package saltkey

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

// Verb is a kind of change.
type Verb int

// The verbs.
const (
	Accept Verb = iota
	Reject
	Delete
)

// Include widens Accept or Reject beyond the pending keys.
type Include struct{ Accepted, Rejected, Denied bool }

// Dirs returns the directories from which the verb takes keys.
func (v Verb) Dirs(include Include) []Dir {
	if v == Delete {
		return slices.Clone(minionDirs)
	}
	dirs := []Dir{Pending}
	if include.Accepted && v == Reject {
		dirs = append(dirs, Accepted)
	}
	if include.Rejected && v == Accept {
		dirs = append(dirs, Rejected)
	}
	if include.Denied {
		dirs = append(dirs, Denied)
	}
	return dirs
}

// Change is a decision that can be shown before it is made.
type Change struct {
	// Keys are those that it is about.
	Keys Listing
	// Revision is the place in the log that Apply reached.
	Revision uint64

	authority Authority
	verb      Verb
	selector  Selector
	dirs      []Dir
	minions   []minion
}

// Plan finds the keys that a verb would change, and changes nothing.
func Plan(ctx context.Context, a Authority, verb Verb, s Selector, include Include) (*Change, error) {
	c := &Change{authority: a, verb: verb, selector: s, dirs: verb.Dirs(include)}
	var err error
	if c.minions, err = c.read(ctx); err != nil {
		return nil, err
	}
	c.Keys = s.narrow(arrange(c.minions, c.dirs))
	return c, nil
}

// withdrawsByPattern reports whether the change also reaches the accepted keys that a restore lost.
func (c *Change) withdrawsByPattern() bool {
	return slices.Contains(c.dirs, Accepted) && c.selector.patterns != nil
}

func (c *Change) read(ctx context.Context) ([]minion, error) {
	return c.selector.read(ctx, c.authority, &pb.ListRequest{WithLost: c.withdrawsByPattern()})
}

// Apply decides on the planned keys, each by its identity, and returns the part
// of Keys for which that is done. An id that fails does not stop the others;
// the error names each. One whose keys have changed since the plan is left alone.
// The error is a Conflict, unless a call failed: then it has that call's kind.
func (c *Change) Apply(ctx context.Context) (Listing, error) {
	keys, failures, err := c.choose(ctx)
	if err != nil {
		return nil, err
	}
	undecided := map[string]int{}
	for _, key := range keys {
		undecided[key.GetName()]++
	}
	err = c.send(ctx, keys, func(outcome *pb.Outcome) {
		if rpc.Succeeded(outcome.GetResult()) {
			undecided[outcome.GetName()]--
		} else {
			failures = append(failures, fmt.Errorf("%s: %s", display.Name(outcome.GetName()), outcome.GetMessage()))
		}
	})
	done := Selector{selects: func(id string, dir Dir) bool {
		left, sent := undecided[id]
		return sent && left == 0 && c.selector.selects(id, dir)
	}}
	kind := errkind.Conflict
	if err != nil {
		kind = errkind.Of(err)
	}
	return done.narrow(arrange(c.minions, c.dirs)), kind.Wrap(errors.Join(append(failures, err)...))
}

// choose returns the keys to decide on, and the reason for each id that it leaves out.
func (c *Change) choose(ctx context.Context) (keys []*pb.Entry, failures []error, err error) {
	// A prompt may have stood for hours, in which someone revoked what it shows.
	minions, err := c.read(ctx)
	if err != nil {
		return nil, nil, err
	}
	current := make(map[string]minion, len(minions))
	for _, m := range minions {
		current[m.id()] = m
	}
	for _, m := range c.minions {
		chosen := slices.DeleteFunc(m.in(c.dirs...), func(key *pb.Entry) bool { return !c.selector.selects(m.id(), dirOf(key)) })
		switch {
		case len(chosen) == 0:
		case !slices.EqualFunc(m, current[m.id()], sameStanding):
			failures = append(failures, errkind.Conflict.Errorf("%s: its keys changed after they were listed; look at them again", display.Name(m.id())))
		case c.verb == Accept && m.contests(chosen):
			failures = append(failures, m.rivalsError())
		case c.verb == Delete && len(chosen) == len(m.in(minionDirs...)):
			// A superseded key that stayed behind would shut the id out.
			keys = append(keys, m...)
		default:
			keys = append(keys, chosen...)
		}
	}
	return keys, failures, nil
}

func sameStanding(a, b *pb.Entry) bool {
	return a.GetIdentity() == b.GetIdentity() && a.GetState() == b.GetState()
}

// contests reports whether accepting would be a guess. To include denied keys
// is to ask that one of them replace the accepted key, so that is none.
func (m minion) contests(chosen minion) bool {
	rivals := m.in(Pending, Denied, Accepted)
	if dirOf(chosen[0]) == Denied {
		rivals = m.in(Pending, Denied)
	}
	return len(chosen) > 1 || slices.ContainsFunc(rivals, func(key *pb.Entry) bool { return key != chosen[0] })
}

func (m minion) rivalsError() error {
	var rivals []string
	for _, key := range m.in(minionDirs...) {
		rivals = append(rivals, fmt.Sprintf("%s (%s)", key.GetFingerprint(), dirOf(key)))
	}
	return errkind.Conflict.Errorf("%s has rival keys: %s; run `salt-call --local key.finger` on the minion, then `%s`", display.Name(m.id()),
		strings.Join(rivals, ", "), display.Shell("fleetpki", "accept", "--fingerprint", "FINGERPRINT", "--", glob.Escape(m.id())))
}

func (c *Change) send(ctx context.Context, keys []*pb.Entry, record func(*pb.Outcome)) error {
	var revocations, others []*pb.Target
	for _, key := range keys {
		target := &pb.Target{Name: key.GetName(), Kind: pb.Kind_KIND_SALT, Fingerprint: key.GetIdentity()}
		if c.verb == Reject && dirOf(key) == Accepted {
			revocations = append(revocations, target)
		} else {
			others = append(others, target)
		}
	}
	if err := rpc.Decide(ctx, c.noting(c.authority.Revoke), revocations, record); err != nil {
		return err
	}
	calls := map[Verb]rpc.Decider{Accept: c.authority.Accept, Reject: c.authority.Reject, Delete: c.authority.Clean}
	return rpc.Decide(ctx, c.noting(calls[c.verb]), others, record)
}

// noting keeps the revision of each decision, and tells the authority the globs behind it.
func (c *Change) noting(decide rpc.Decider) rpc.Decider {
	return func(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
		for _, pattern := range c.selector.patterns {
			if c.withdrawsByPattern() && glob.IsPattern(pattern) && len(selection.GetGlobs()) < rpc.MaxTargets {
				selection.Globs = append(selection.Globs, &pb.Target{Name: pattern, Kind: pb.Kind_KIND_SALT})
			}
		}
		decision, err := decide(ctx, selection)
		c.Revision = max(c.Revision, decision.GetRevision())
		return decision, err
	}
}
