package authority

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/blocklist"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

var errDryRun = errors.New("dry run")

// rule applies a decision to one name of one kind. It writes nothing unless it succeeds.
type rule func(tx *state.Tx, target *pb.Target) verdict

// rules are the kinds that a decision applies to.
type rules map[pb.Kind]rule

// part is one name of one kind that a target stands for.
type part struct {
	kind pb.Kind
	name string
}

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

func checkSelection(c Caller, s *pb.Selection) error {
	if max(len(s.GetTargets()), len(s.GetGlobs())) > rpc.MaxTargets {
		return errkind.Invalid.Errorf("a decision takes %d names at most; send them in batches", rpc.MaxTargets)
	}
	return c.Require(pb.Role_ROLE_ADMIN)
}

// decide applies rules to each name of a selection, as it is written.
func (a *Authority) decide(ctx context.Context, c Caller, s *pb.Selection, r rules) (*pb.Decision, error) {
	if err := checkSelection(c, s); err != nil {
		return nil, err
	}
	return a.decideEach(ctx, c, s, func(tx *state.Tx, target *pb.Target) []*pb.Outcome { return r.apply(tx, c, target, nil) })
}

// decideEach decides on a selection in one transaction. When it returns, every
// revocation is in the CRL.
func (a *Authority) decideEach(ctx context.Context, c Caller, s *pb.Selection, decide func(*state.Tx, *pb.Target) []*pb.Outcome) (*pb.Decision, error) {
	var outcomes []*pb.Outcome
	revision, err := a.commit.Change(ctx, c, func(tx *state.Tx) error {
		for _, target := range s.GetTargets() {
			outcomes = append(outcomes, decide(tx, target)...)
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
	if err := a.signer.RefreshCRLs(ctx); err != nil {
		return nil, fmt.Errorf("the decision is stored, but the CRL could not be signed; repeat the command once this is mended: %w", err)
	}
	return &pb.Decision{Outcomes: outcomes, Revision: revision}, nil
}

// hostKinds returns the kinds that a request means. Frontends and admins are
// among them only if their kind is named.
func hostKinds(kind pb.Kind) []pb.Kind {
	if kind == pb.Kind_KIND_UNSPECIFIED {
		return []pb.Kind{pb.Kind_KIND_PUPPET, pb.Kind_KIND_SALT}
	}
	return []pb.Kind{kind}
}

func (p part) outcome(v verdict) *pb.Outcome {
	return &pb.Outcome{Name: p.name, Kind: p.kind, Result: v.result, Message: v.message, Fingerprint: v.fingerprint, Serial: v.serial}
}

// apply decides on a target, and then on the further parts of the same machine,
// which the caller must be allowed to reach.
func (r rules) apply(tx *state.Tx, c Caller, target *pb.Target, further []part) []*pb.Outcome {
	asked := part{target.GetKind(), target.GetName()}
	if err := mayReach(c, target.GetKind(), target.GetName()); err != nil {
		return []*pb.Outcome{asked.outcome(refused(err))}
	}
	kinds := slices.DeleteFunc(hostKinds(target.GetKind()), func(kind pb.Kind) bool { return r[kind] == nil })
	if len(kinds) == 0 {
		return []*pb.Outcome{asked.outcome(refused(fmt.Errorf("this decision does not apply to the kind %s", display.Word(target.GetKind()))))}
	}
	var parts []part
	for _, kind := range kinds {
		parts = append(parts, part{kind, target.GetName()})
	}
	var outcomes, beside []*pb.Outcome
	succeeded := false
	for _, p := range append(parts, further...) {
		switch v := r[p.kind](tx, &pb.Target{Name: p.name, Kind: p.kind, Fingerprint: target.GetFingerprint()}); {
		case v.beside:
			beside = append(beside, p.outcome(v))
		case v.result != pb.Result_RESULT_NOT_FOUND:
			outcomes, succeeded = append(outcomes, p.outcome(v)), succeeded || rpc.Succeeded(v.result)
		}
	}
	if !succeeded {
		outcomes = append(outcomes, beside...)
	}
	if len(outcomes) == 0 {
		missing := notFound
		missing.message = unknownName(&tx.View, c, kinds, target.GetName())
		return []*pb.Outcome{asked.outcome(missing)}
	}
	return outcomes
}

func mayReach(c Caller, kind pb.Kind, name string) error {
	if _, isMember := memberRoles[kind]; isMember {
		return c.RequireFullReader()
	}
	return c.RequireNames(name)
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
	case lower != name && c.Covers(lower) && (v.Host(lower) != nil || v.Minion(lower) != nil):
		return missing + fmt.Sprintf("; did you mean %q?", lower)
	}
	for kind, role := range memberRoles {
		if !c.Limited() && v.HasIssued(role, name) {
			return missing + "; if you mean the " + kindNouns[kind] + ", add --kind " + kindNouns[kind]
		}
	}
	return missing + "; `fleetpki list --all` shows the names"
}

// hostDER returns the request or else the certificate.
func hostDER(host *pb.Host) []byte {
	if host.GetRequest() != nil {
		return host.GetRequest().GetDer()
	}
	return host.GetCertificate()
}

func fits(target *pb.Target, der []byte) bool {
	return target.GetFingerprint() == "" || ca.SameFingerprint(target.GetFingerprint(), ca.Fingerprint(der))
}

// fitsHost also takes the fingerprint of the request that a certificate answers,
// which is the one that the operator reviewed.
func fitsHost(target *pb.Target, host *pb.Host) bool {
	return fits(target, hostDER(host)) || ca.SameFingerprint(target.GetFingerprint(), ca.FormatDigest(host.GetRequestDigest()))
}

func wrongFingerprint(target *pb.Target, host *pb.Host) verdict {
	return misses("%s now has the fingerprint %s, not %q; compare with `puppet agent --fingerprint` on that host",
		host.GetName(), state.HostFingerprint(host), target.GetFingerprint())
}

func hostDone(changed bool, host *pb.Host) verdict {
	if host == nil {
		return done(changed, "", "")
	}
	serial := ""
	if cert, err := x509.ParseCertificate(host.GetCertificate()); err == nil {
		serial = state.FormatSerial(cert.SerialNumber.Bytes())
	}
	return done(changed, state.HostFingerprint(host), serial)
}

// Reject refuses what waits. Puppet has no state for that, so its request is dropped.
func (a *Authority) Reject(ctx context.Context, c Caller, s *pb.Selection) (*pb.Decision, error) {
	return a.decide(ctx, c, s, rules{pb.Kind_KIND_PUPPET: rejectHost, pb.Kind_KIND_SALT: saltRule(keystore.Claims.Reject, putKeys)})
}

func rejectHost(tx *state.Tx, target *pb.Target) verdict {
	host := tx.Host(target.GetName())
	switch {
	case host == nil:
		return notFound
	case host.GetRequest() == nil:
		return misses("%s has a certificate and no request waits; use `fleetpki revoke` or `fleetpki clean`", host.GetName())
	case !fitsHost(target, host):
		return wrongFingerprint(target, host)
	}
	tx.PutHost(&pb.Host{Name: host.GetName()})
	tx.Log(state.HostEvent(pb.Action_ACTION_REJECTED, host, ""))
	return hostDone(true, host)
}

// admit is decide for rules that let hosts in. An outcome says where a block keeps its host out all the same.
func (a *Authority) admit(ctx context.Context, c Caller, s *pb.Selection, r rules) (*pb.Decision, error) {
	blocks, err := state.Read(ctx, a.db, func(v *state.View) []*pb.Block { return a.feed.Blocks(v, c) })
	if err != nil {
		return nil, err
	}
	decision, err := a.decide(ctx, c, s, r)
	for _, o := range decision.GetOutcomes() {
		for _, block := range blocklist.Against(blocks, o) {
			o.Message = strings.TrimPrefix(o.GetMessage()+"; "+block.GetReason(), "; ")
		}
	}
	return decision, err
}
