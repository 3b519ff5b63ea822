package presence

import (
	"cmp"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/salt/idlist"
	"github.com/fleetpki/fleetpki/internal/state"
)

// part is a signed host or an accepted Salt key.
type part struct {
	kind           pb.Kind
	name, identity string
	// since is when it was admitted or renewed, and seen is nil if it has never been seen.
	since time.Time
	seen  *pb.LastSeen
	// One of these is set.
	host *pb.Host
	key  *pb.SaltKey
}

// admitted returns the part that holds a name, or nil.
func admitted(v *state.View, kind pb.Kind, name string) *part {
	p := &part{kind: kind, name: name}
	switch kind {
	case pb.Kind_KIND_PUPPET:
		if p.host = v.Host(name); state.HostState(p.host) != pb.State_STATE_SIGNED {
			return nil
		}
		p.identity, p.since = state.HostIdentity(p.host), p.host.GetSince().AsTime()
	case pb.Kind_KIND_SALT:
		if p.key = state.AcceptedKey(v.Minion(name)); p.key == nil {
			return nil
		}
		p.identity, p.since = p.key.GetIdentity(), p.key.GetSince().AsTime()
	default:
		return nil
	}
	p.seen = v.LastSeen(kind, name, p.identity)
	return p
}

// last returns when the part's silence began.
func (p *part) last() time.Time { return later(p.since, p.seen.GetTime().AsTime()) }

func (p *part) terms(v *state.View) *pb.Terms {
	if p.host != nil {
		return v.ServedIssuance(p.host).GetTerms()
	}
	return p.key.GetTerms()
}

// clean frees the name as an admin's clean does, and says why in the audit trail.
func (p *part) clean(tx *state.Tx, why string) error {
	before := len(tx.Events())
	if p.host != nil {
		tx.FreeHost(p.name, state.ReasonCessationOfOperation)
	} else if err := admission.PutKeys(tx, &pb.Minion{Id: p.name}, ""); err != nil {
		return err
	}
	for _, event := range tx.Events()[before:] {
		if event.GetAction() == pb.Action_ACTION_CLEANED {
			event.Detail = why
		}
	}
	return nil
}

// AddLastSeen says in an entry when and where its key was last seen, if ever.
func AddLastSeen(v *state.View, e *pb.Entry) {
	var seen *pb.LastSeen
	switch {
	case e.GetKind() == pb.Kind_KIND_SALT:
		seen = v.LastSeen(e.GetKind(), e.GetName(), e.GetIdentity())
	case e.GetKind() == pb.Kind_KIND_PUPPET && !e.GetSerialOnly():
		seen = v.LastSeen(e.GetKind(), e.GetName(), state.HostIdentity(v.Host(e.GetName())))
	}
	e.LastSeen, e.SeenAt = seen.GetTime(), seen.GetFrontend()
}

// Gone reports whether the machine of a signed host or an accepted key is known to have been silent
// for d, in Puppet and in Salt, under any letter case. If nobody knows, unknown says why.
func (w *Watch) Gone(v *state.View, kind pb.Kind, name string, d time.Duration) (gone bool, unknown string) {
	own := admitted(v, kind, name)
	if own == nil || w.now.Sub(own.last()) < d {
		return false, ""
	}
	unknown = w.doubt(own, d)
	for other, names := range [][]string{v.CertnameSpellings(name), v.MinionSpellings(name)} {
		for _, spelling := range names {
			p := admitted(v, kinds[other], spelling)
			if p == nil {
				continue
			}
			if w.now.Sub(p.last()) < d {
				return false, ""
			}
			unknown = cmp.Or(unknown, w.doubt(p, d))
		}
	}
	return unknown == "", unknown
}

const (
	// listingGap is several of the minutes between a master's lists of who is present.
	listingGap = 5 * time.Minute
	// sessionKeyLife is a little over Salt's publish_session, after which a minion signs in again for its next job.
	sessionKeyLife = 25 * time.Hour
)

func (w *Watch) doubt(p *part, d time.Duration) string {
	watch := w.kinds[p.kind]
	switch {
	case watch.blind != "" || p.kind != pb.Kind_KIND_SALT:
	case len(w.scopes) > 0 && !slices.ContainsFunc(w.scopes, func(s idlist.Scope) bool { return s.Has(p.name) }):
		return "no master lets the minion in, so it may be knocking unseen; add its id to --salt-keys of its master's frontend"
	case p.seen != nil && p.seen.GetTime().AsTime().Sub(p.seen.GetListed().AsTime()) > listingGap:
		// Salt tells who is present by matching addresses with grains, so such a minion may be connected all along.
		return "the minion has called, but no master listed it as present then; see that minion_data_cache is on, and that no NAT is in between"
	case p.seen == nil && p.since.Before(watch.from) && watch.to.Sub(watch.from) < sessionKeyLife:
		// It may have signed in during that break, and be one that no master can list.
		return "the minion has never been seen, and was accepted before the latest break, which ended at " + watch.from.UTC().Format(time.RFC3339) + "; ask again a day after that"
	case watch.to.Sub(p.last()) < d:
		return "a Salt master has yet to list who is present; ask again after its loop_interval"
	}
	return watch.doubt(p.last(), d)
}
