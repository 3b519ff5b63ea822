package admission

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/identity"
	"github.com/fleetpki/fleetpki/internal/authority/policy"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// maxClaims bounds what is kept of a JWT for Explain.
const maxClaims = 8 << 10

// NoteAttempt keeps for Explain what a host showed, and why that did not admit it. It keeps the claims, but never the JWT.
func (g *Gate) NoteAttempt(ctx context.Context, f ByRule, cause error) {
	if cause == nil || errkind.CodeOf(cause) == rpc.Repeat {
		return
	}
	attempt := &pb.Attempt{Name: f.host.Name, Refusal: commit.Clip(cause.Error(), maxReason)}
	if f.host.Source.IsValid() {
		attempt.Source = f.host.Source.String()
	}
	if who := f.host.Identity; who != nil && len(who.JSON) <= maxClaims {
		attempt.Issuers, attempt.Claims = who.Issuers, who.JSON
	} else if who != nil {
		attempt.Refusal += fmt.Sprintf("; its claims are over %d KiB, so they were not kept, and the rules are shown without them", maxClaims>>10)
	}
	if _, err := g.commit.DB.Change(ctx, nil, func(tx *state.Tx) error {
		attempt.Time = timestamppb.New(tx.Now())
		tx.PutAttempt(f.host.Kind, attempt)
		return nil
	}); err != nil && ctx.Err() == nil {
		g.commit.QuotaLog().Error("could not record why a host was not admitted", "error", err)
	}
}

// Explain says, for Puppet and for Salt, what admitted a name, and what the rules make of its last request that was not admitted.
func (g *Gate) Explain(ctx context.Context, caller commit.Caller, name string) (explanations []*pb.Explanation, err error) {
	if err := caller.RequireReader(); err != nil {
		return nil, err
	}
	err = g.commit.DB.View(ctx, func(v *state.View) error {
		p, err := g.Policy(v)
		if err != nil {
			return err
		}
		for _, h := range []policy.Host{{Kind: pb.Kind_KIND_PUPPET, Name: strings.ToLower(name)}, {Kind: pb.Kind_KIND_SALT, Name: name}} {
			if e := explain(v, p, h); e != nil && caller.Covers(h.Name) {
				explanations = append(explanations, e)
			}
		}
		return nil
	})
	if err == nil && explanations == nil {
		err = cmp.Or(caller.RequireNames(name), errkind.NotFound.Errorf("nothing is known of %.300q: it has no certificate, key or request, and no attempt of its is still kept", name))
	}
	return explanations, err
}

// ExplainIn is Explain for one kind, and for a caller that has checked who asks. It is nil if nothing is known.
func (g *Gate) ExplainIn(v *state.View, kind pb.Kind, name string) (*pb.Explanation, error) {
	p, err := g.Policy(v)
	if err != nil {
		return nil, err
	}
	return explain(v, p, policy.Host{Kind: kind, Name: name}), nil
}

func explain(v *state.View, p *policy.Policy, h policy.Host) *pb.Explanation {
	e, since, waiting := standing(v, h.Kind, h.Name)
	attempt := v.Attempt(h.Kind, h.Name)
	// What a host showed while it waited is of no interest once it is admitted, nor for a later request without an identity.
	if attempt.GetTime().AsTime().Before(since) || waiting != nil && attempt.GetTime().AsTime().Before(waiting.GetTime().AsTime().Add(-time.Minute)) {
		attempt = nil
	}
	if attempt = cmp.Or(attempt, waiting); attempt == nil {
		if e.GetState() == pb.State_STATE_UNSPECIFIED && e.GetDetail() == "" {
			return nil
		}
		return e
	}
	h.Source, _ = netip.ParseAddr(attempt.GetSource())
	if attempt.GetClaims() != nil {
		h.Identity, _ = identity.NewVerified(attempt.GetIssuers(), attempt.GetClaims()) // They were read once.
	}
	e.Asked, e.Source, e.Refusal, e.Identities = attempt.GetTime(), attempt.GetSource(), attempt.GetRefusal(), attempt.GetIssuers()
	e.Claims, e.Rules = strings.ToValidUTF8(string(attempt.GetClaims()), "?"), p.Explain(h)
	return e
}

// standing describes what holds a name, and since when it does. waiting is set if a request or a key waits under it.
func standing(v *state.View, kind pb.Kind, name string) (e *pb.Explanation, since time.Time, waiting *pb.Attempt) {
	e = &pb.Explanation{Kind: kind}
	var rivals []string // by fingerprint
	if kind == pb.Kind_KIND_PUPPET {
		host := v.Host(name)
		if e.State = state.HostState(host); e.GetState() == pb.State_STATE_REQUESTED {
			waiting = &pb.Attempt{Time: host.GetSince(), Source: host.GetRequest().GetSource(), Refusal: host.GetRequest().GetHeldBecause()}
		}
		issuance := v.ServedIssuance(host)
		e.AdmittedBy, e.Rule = issuance.GetRule(), issuance.GetTerms().GetPolicyRule()
	} else {
		for _, key := range v.Minion(name).GetKeys() {
			if e.GetState() != pb.State_STATE_ACCEPTED {
				e.State, e.AdmittedBy, e.Rule = key.GetState(), key.GetRule(), key.GetTerms().GetPolicyRule()
			}
			if key.GetState() == pb.State_STATE_PENDING || key.GetState() == pb.State_STATE_DENIED {
				waiting = &pb.Attempt{Time: key.GetSince()}
			}
			if key.GetState() != pb.State_STATE_ACCEPTED {
				rivals = append(rivals, keystore.Fingerprint(key.GetText()))
			}
		}
	}
	admissions, free := []pb.Action{pb.Action_ACTION_SIGNED, pb.Action_ACTION_ACCEPTED, pb.Action_ACTION_IMPORTED}, e.GetState() == pb.State_STATE_UNSPECIFIED
	cleaned := false
	for item := range v.Recent(name) {
		event, at := item.GetEvent(), item.GetTime().AsTime()
		detail := cmp.Or(event.GetDetail(), "by "+item.GetActor().GetName())
		switch {
		case event.GetKind() != kind:
		case e.GetState() == pb.State_STATE_ACCEPTED && slices.Contains(rivals, event.GetFingerprint()): // An import brings those too.
		case slices.Contains(admissions, event.GetAction()):
			if e.Admission = item; cleaned {
				return e, since, waiting
			}
			if e.GetAdmittedBy() != "" {
				e.Detail = detail
			}
			return e, at, waiting
		case free && !cleaned && event.GetAction() == pb.Action_ACTION_CLEANED:
			cleaned, since, e.Detail = true, at, "cleaned at "+at.UTC().Format(time.RFC3339)+": "+detail
		}
	}
	return e, since, waiting
}
