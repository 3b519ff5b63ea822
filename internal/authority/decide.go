package authority

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/display"
	"github.com/fleetpki/fleetpki/internal/errkind"
	"github.com/fleetpki/fleetpki/internal/paging"
	"github.com/fleetpki/fleetpki/internal/state"
)

var errDryRun = errors.New("dry run")

// rule applies a decision to one name of one kind. It writes nothing unless it succeeds.
type rule func(tx *state.Tx, target *pb.Target) verdict

// rules are the kinds that a decision applies to.
type rules map[pb.Kind]rule

// verdict is an outcome before the kinds of a name are put together.
type verdict struct {
	result              pb.Result
	message             string
	fingerprint, serial string
	// beside means that the decision was probably meant for the name's other kind.
	beside bool
}

var notFound = verdict{result: pb.Result_RESULT_NOT_FOUND}

func done(changed bool, fingerprint, serial string) verdict {
	v := verdict{result: pb.Result_RESULT_UNCHANGED, fingerprint: fingerprint, serial: serial}
	if changed {
		v.result = pb.Result_RESULT_CHANGED
	}
	return v
}

func refused(cause error) verdict {
	if errkind.Of(cause) == errkind.Forbidden {
		return verdict{result: pb.Result_RESULT_FORBIDDEN, message: cause.Error()}
	}
	return verdict{result: pb.Result_RESULT_REFUSED, message: cause.Error()}
}

// misses refuses a decision that does not fit this kind's state or fingerprint.
func misses(format string, args ...any) verdict {
	return verdict{result: pb.Result_RESULT_REFUSED, message: fmt.Sprintf(format, args...), beside: true}
}

func (v verdict) succeeded() bool {
	return v.result == pb.Result_RESULT_CHANGED || v.result == pb.Result_RESULT_UNCHANGED
}

func checkSelection(c Caller, s *pb.Selection) error {
	if len(s.GetTargets()) > paging.MaxTargets {
		return errkind.Invalid.Errorf("a decision takes %d names at most; send them in batches", paging.MaxTargets)
	}
	return c.require(pb.Role_ROLE_ADMIN)
}

// decide applies rules to a selection in one transaction. When it returns, every
// revocation is in the CRL.
func (a *Authority) decide(ctx context.Context, c Caller, s *pb.Selection, r rules) (*pb.Decision, error) {
	if err := checkSelection(c, s); err != nil {
		return nil, err
	}
	var outcomes []*pb.Outcome
	revision, err := a.change(ctx, c, func(tx *state.Tx) error {
		for _, target := range s.GetTargets() {
			outcomes = append(outcomes, r.apply(tx, c, target)...)
		}
		if s.GetDryRun() {
			return errDryRun
		}
		return nil
	})
	if errors.Is(err, errDryRun) {
		return &pb.Decision{Outcomes: outcomes}, nil
	}
	if err != nil {
		return nil, err
	}
	if err := a.refreshCRLs(ctx); err != nil {
		return nil, fmt.Errorf("the decision is stored, but the CRL could not be signed; repeat the command once this is mended: %w", err)
	}
	return &pb.Decision{Outcomes: outcomes, Revision: revision}, nil
}

// hostKinds returns the kinds that a request means. Frontends and admins are
// reached only by naming their kind.
func hostKinds(kind pb.Kind) []pb.Kind {
	if kind == pb.Kind_KIND_UNSPECIFIED {
		return []pb.Kind{pb.Kind_KIND_PUPPET, pb.Kind_KIND_SALT}
	}
	return []pb.Kind{kind}
}

func (r rules) apply(tx *state.Tx, c Caller, target *pb.Target) []*pb.Outcome {
	outcome := func(kind pb.Kind, v verdict) *pb.Outcome {
		return &pb.Outcome{Name: target.GetName(), Kind: kind, Result: v.result, Message: v.message, Fingerprint: v.fingerprint, Serial: v.serial}
	}
	if err := c.mayReach(target.GetKind(), target.GetName()); err != nil {
		return []*pb.Outcome{outcome(target.GetKind(), refused(err))}
	}
	kinds := slices.DeleteFunc(hostKinds(target.GetKind()), func(kind pb.Kind) bool { return r[kind] == nil })
	if len(kinds) == 0 {
		return []*pb.Outcome{outcome(target.GetKind(), refused(fmt.Errorf("this decision does not apply to the kind %s", display.Word(target.GetKind()))))}
	}
	var outcomes, beside []*pb.Outcome
	succeeded := false
	for _, kind := range kinds {
		switch v := r[kind](tx, target); {
		case v.beside:
			beside = append(beside, outcome(kind, v))
		case v.result != pb.Result_RESULT_NOT_FOUND:
			outcomes, succeeded = append(outcomes, outcome(kind, v)), succeeded || v.succeeded()
		}
	}
	if !succeeded {
		outcomes = append(outcomes, beside...)
	}
	if len(outcomes) == 0 {
		missing := notFound
		missing.message = unknownName(&tx.View, c, kinds, target.GetName())
		return []*pb.Outcome{outcome(target.GetKind(), missing)}
	}
	return outcomes
}

func (c Caller) mayReach(kind pb.Kind, name string) error {
	if _, isMember := memberRoles[kind]; isMember {
		return c.requireFullAdmin()
	}
	return c.requireNames(name)
}

var kindNouns = map[pb.Kind]string{
	pb.Kind_KIND_PUPPET: "Puppet request or certificate", pb.Kind_KIND_SALT: "Salt key",
	pb.Kind_KIND_FRONTEND: "frontend", pb.Kind_KIND_ADMIN: "admin",
}

// unknownName words a failed look-up, with the likeliest slip.
func unknownName(v *state.View, c Caller, kinds []pb.Kind, name string) string {
	nouns := make([]string, len(kinds))
	for i, kind := range kinds {
		nouns[i] = kindNouns[kind]
	}
	missing := fmt.Sprintf("no %s is named %q", strings.Join(nouns, " and no "), name)
	lower := strings.ToLower(name)
	switch {
	case v.Minion(name) != nil && !slices.Contains(kinds, pb.Kind_KIND_SALT):
		return missing + "; a Salt key is, and `fleetpki accept` admits those"
	case v.Host(name) != nil && !slices.Contains(kinds, pb.Kind_KIND_PUPPET):
		return missing + "; a Puppet host is, and `fleetpki sign` admits those"
	case lower != name && c.covers(lower) && (v.Host(lower) != nil || v.Minion(lower) != nil):
		return missing + fmt.Sprintf("; did you mean %q?", lower)
	}
	for kind, role := range memberRoles {
		if !c.limited() && len(v.IssuedTo(role, name)) > 0 {
			return missing + "; if you mean the " + kindNouns[kind] + ", add --kind " + kindNouns[kind]
		}
	}
	return missing + "; `fleetpki list --all` shows the names"
}
