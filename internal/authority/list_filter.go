package authority

import (
	"context"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/hierarchy"
	"github.com/fleetpki/fleetpki/internal/authority/presence"
	"github.com/fleetpki/fleetpki/internal/authority/recovery"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

var errNotSeen = errkind.Invalid.Errorf("--not-seen takes a positive duration, and is only for Puppet hosts and Salt keys")

// prepareFilters returns the request as a listing takes it, and the watch if it asks who is gone.
func (a *Authority) prepareFilters(ctx context.Context, r *pb.ListRequest) (_ *pb.ListRequest, watch *presence.Watch, err error) {
	if now := a.clock.Earliest(); r.GetExpired() && (r.GetExpiresBefore() == nil || r.GetExpiresBefore().AsTime().After(now)) {
		if err := a.clock.Failure(); err != nil {
			return nil, nil, err
		}
		r = proto.CloneOf(r)
		r.ExpiresBefore = timestamppb.New(now)
	}
	if r.GetNotSeen() == nil {
		return r, nil, nil
	}
	if _, isMember := memberRoles[r.GetKind()]; isMember || r.GetNotSeen().AsDuration() <= 0 {
		return nil, nil, errNotSeen
	}
	watch, err = a.presence.Watch(ctx)
	return r, watch, err
}

// lacksTraits reports whether an entry has other extensions than a request asks for.
func lacksTraits(e *pb.Entry, r *pb.ListRequest) bool {
	for name, wanted := range r.GetExtensions() {
		if value, ok := e.GetExtensions()[name]; !ok || value != wanted {
			return true
		}
	}
	return false
}

// addStandings adds to the Puppet hosts among entries what each holds, and where it stands with the CAs.
func addStandings(v *state.View, judge hierarchy.Judge, entries []*pb.Entry) {
	entries = slices.DeleteFunc(slices.Clone(entries), func(e *pb.Entry) bool {
		return e.GetKind() != pb.Kind_KIND_PUPPET || e.GetState() == pb.State_STATE_REQUESTED
	})
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = e.GetName()
	}
	for i, holder := range v.HoldersOf(names) {
		e, served := entries[i], holder.Served
		if e.GetState() == pb.State_STATE_SIGNED {
			e.Readiness, e.Unmoved = judge.Readiness(holder), judge.Unmoved(holder)
		}
		if e.GetSerialOnly() {
			continue
		}
		e.Holding, e.Issuer = holder.Seen.GetHolding(), served.GetIssuerId()
		if judge.CutOff(served) {
			e.Note = "its CA has left the bundle; run `" + display.Shell("fleetpki", "clean", "--kind", "puppet", e.GetName()) + "`, remove Puppet's ssldir there, and enrol it again"
		}
	}
}

// standsOtherwise reports whether an entry has another issuer or readiness than a request asks for.
// A host has not left a CA for as long as it says that its certificate is from there.
func standsOtherwise(e *pb.Entry, r *pb.ListRequest) bool {
	held := e.GetState() == pb.State_STATE_SIGNED && strings.HasPrefix(e.GetHolding().GetIssuerId(), r.GetIssuer())
	return !held && !strings.HasPrefix(e.GetIssuer(), r.GetIssuer()) || len(r.GetReadiness()) > 0 && !slices.Contains(r.GetReadiness(), e.GetReadiness())
}

// withSightings adds to the entries of one kind when each was last seen. With a watch, it keeps
// only those that are gone, and those of which nobody knows, which it marks as unknown.
func withSightings(v *state.View, entries []*pb.Entry, r *pb.ListRequest, watch *presence.Watch) []*pb.Entry {
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = e.GetName()
	}
	v.PrefetchSeen(entries[0].GetKind(), names)
	return slices.DeleteFunc(entries, func(e *pb.Entry) bool {
		gone := watch == nil
		switch presence.AddLastSeen(v, e); {
		case gone:
		case e.GetSerialOnly():
			e.Unknown = "only the serial of its certificate is on record; clean it by its name"
		case e.GetState() == pb.State_STATE_SIGNED || e.GetState() == pb.State_STATE_ACCEPTED:
			gone, e.Unknown = watch.Gone(v, e.GetKind(), e.GetName(), r.GetNotSeen().AsDuration())
		}
		return !gone && e.GetUnknown() == ""
	})
}

// CleanUnseen is Clean for the targets that a listing with the same not_seen would still select.
func (a *Authority) CleanUnseen(ctx context.Context, c Caller, r *pb.CleanRequest) (*pb.Decision, error) {
	if err := checkSelection(c, r.GetSelection()); err != nil {
		return nil, err
	}
	_, watch, err := a.prepareFilters(ctx, &pb.ListRequest{NotSeen: r.GetNotSeen()})
	if err != nil {
		return nil, err
	}
	guarded := rules{}
	for _, kind := range hostKinds(pb.Kind_KIND_UNSPECIFIED) {
		clean := cleanRules(c)[kind]
		guarded[kind] = func(tx *state.Tx, target *pb.Target) verdict {
			switch gone, unknown := watch.Gone(&tx.View, kind, target.GetName(), r.GetNotSeen().AsDuration()); {
			case unknown != "":
				return misses("nobody knows any more whether it is gone: %s", unknown)
			case gone && kind == pb.Kind_KIND_SALT && recovery.NamesKey(target.GetFingerprint(), state.AcceptedKey(tx.Minion(target.GetName()))):
				// The keys that this one replaced go too, or the id would be left looking revoked.
				return clean(tx, &pb.Target{Name: target.GetName(), Kind: kind})
			case gone || tx.Host(target.GetName()) == nil && tx.Minion(target.GetName()) == nil:
				return clean(tx, target)
			default:
				return misses("it has been seen or decided on since it was listed, so it is left alone")
			}
		}
	}
	return a.withdraw(ctx, c, r.GetSelection(), cleaning, state.ReasonCessationOfOperation, guarded)
}
