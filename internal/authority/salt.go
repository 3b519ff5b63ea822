package authority

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/recovery"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// maxOffers bounds one call, and so one transaction.
const maxOffers = 500

// offer is one key that a minion showed, or why it is none.
type offer struct {
	id      string
	key     keystore.Key
	refusal error
	// listed and autorejected are what the lists make of the id.
	listed       admission.Autosign
	autorejected bool
}

func newOffer(id string, text []byte, lists admission.SaltLists) offer {
	o := offer{id: id, refusal: keystore.CheckID(id)}
	if o.refusal == nil {
		o.key, o.refusal = keystore.ParseKey(text)
		o.listed, o.autorejected = lists.Judge(id)
	}
	return o
}

// Offer records the keys that minions showed to a frontend's master, in one
// transaction. A bad one is refused alone. A policy program decides on them after the call.
func (a *Authority) Offer(ctx context.Context, c Caller, keys []*pb.OfferedKey) ([]*pb.OfferResult, error) {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return nil, err
	}
	if len(keys) > maxOffers {
		return nil, errkind.Invalid.Errorf("one call offers %d keys at most; send them in batches", maxOffers)
	}
	config := a.settings()
	if err := config.Limiter.AllowOffers(c.Grant.GetName(), a.now()); err != nil {
		return nil, err
	}
	// The key comes from a minion: the frontend only passes it on.
	minion := Caller{Peer: c.Peer, Frontend: c.Grant.GetName()}
	offers, lists := make([]offer, len(keys)), config.SaltLists()
	for i, key := range keys {
		o := newOffer(string(key.GetId()), key.GetText(), lists)
		if o.refusal == nil {
			question, err := a.gate.QueueKey(ctx, minion, lists, o.id, o.key)
			if err != nil && !errors.Is(err, admission.ErrProgramBusy) {
				return nil, err
			}
			defer question.Ask() // After the commit.
			o.refusal = err
		}
		offers[i] = o
	}
	results := make([]*pb.OfferResult, len(offers))
	_, err := a.commit.Change(ctx, minion, func(tx *state.Tx) error {
		for i, o := range offers {
			if o.refusal == nil {
				o.refusal = o.record(tx, a.gate, config.Limiter, minion.Frontend)
			}
			results[i] = &pb.OfferResult{}
			if o.refusal != nil {
				event := commit.Refusal(pb.Kind_KIND_SALT, o.id, o.refusal)
				// That would crowd out the program's own answers.
				if !errors.Is(o.refusal, admission.ErrProgramBusy) {
					tx.PutRefusal(minion.Actor(), event)
				}
				results[i].Refusal, results[i].Retry = event.GetDetail(), errkind.Of(o.refusal) == errkind.Exhausted
			}
		}
		return nil
	})
	return results, err
}

// record adds the key to its id. If it waits there alone, the lists decide on it. Rivals are for an admin.
func (o offer) record(tx *state.Tx, gate *admission.Gate, limiter *admission.Limiter, frontend string) error {
	old := tx.Minion(o.id)
	claims, err := state.Claims(old).Offer(o.key)
	if err != nil {
		return err
	}
	next := tx.WithClaims(o.id, old, claims)
	key := state.FindKey(next, o.key.Identity)
	if err := limiter.CheckKeyQuota(tx, key.GetState(), old, next); err != nil {
		return err
	}
	if frontend != "" && !slices.Contains(key.GetSeenBy(), frontend) {
		if key.SeenBy = append(slices.Clip(key.GetSeenBy()), frontend); len(state.KeyEvents(old, next)) == 0 {
			tx.Log(state.KeyEvent(pb.Action_ACTION_OFFERED, o.id, key, "already "+display.Word(key.GetState())))
		}
	}
	if err := admission.PutKeys(tx, next, ""); err != nil || len(claims) != 1 || key.GetState() != pb.State_STATE_PENDING {
		return err
	}
	// A key that is not admitted goes on waiting.
	if o.listed.Sign {
		gate.AcceptKey(tx, o.id, claims, o.key.Identity, o.listed)
	}
	// The quota keeps unauthenticated clients from growing every master's minions_rejected without limit.
	if o.autorejected && limiter.CheckQuota(tx, pb.State_STATE_REJECTED, admission.IsBulky(next)) == nil {
		claims[0].State = keystore.Rejected
		return admission.PutKeys(tx, tx.WithClaims(o.id, next, claims), o.listed.Reason)
	}
	return nil
}

// install makes the key the accepted one, if the facts admit it. Of the id's other keys it keeps
// only the one that this revokes, so that neither unauthenticated clients nor rebuilds fill the id.
func (o offer) install(tx *state.Tx, gate *admission.Gate, facts admission.Facts) error {
	claims, err := slices.DeleteFunc(state.Claims(tx.Minion(o.id)), func(c keystore.Claim) bool { return c.State != keystore.Accepted }).Offer(o.key)
	if err != nil {
		return err
	}
	return gate.AcceptKey(tx, o.id, claims, o.key.Identity, facts).Reason
}

// EnrolMinion takes a Salt key from anyone, as a master would, and returns where
// it stands. With the proof of a token, or if a rule fits, the key is accepted or the call fails.
func (a *Authority) EnrolMinion(ctx context.Context, c Caller, r *pb.EnrolMinionRequest) (*pb.EnrolMinionResponse, error) {
	config := a.settings()
	slot, err := config.Limiter.Enter(ctx, c, a.now())
	if err != nil {
		return nil, err
	}
	defer slot.Release()
	lists := config.SaltLists()
	o := newOffer(r.GetId(), []byte(r.GetPublicKey()), lists)
	if o.refusal != nil {
		return nil, a.commit.Refuse(ctx, c, pb.Kind_KIND_SALT, o.id, errkind.Invalid.Wrap(o.refusal))
	}
	publicKey, err := x509.MarshalPKIXPublicKey(o.key.Public())
	if err != nil {
		return nil, err
	}
	claim := token.SaltClaim(o.id, publicKey)
	var facts admission.Facts
	var ruled admission.ByRule
	if r.GetProof() != nil {
		facts = admission.VerifyToken(claim, r.GetProof())
	} else if ruled, err = a.gate.MatchRules(ctx, c, pb.Kind_KIND_SALT, claim, r.GetIdentity(), slot); err != nil {
		return nil, a.commit.NoteConflict(ctx, c, pb.Kind_KIND_SALT, o.id, err)
	} else if ruled.Fits() && !o.autorejected {
		facts = ruled
	}
	var question *admission.Question
	if facts == nil {
		if question, err = a.gate.QueueKey(ctx, c, lists, o.id, o.key); err != nil {
			return nil, err
		}
	}
	reply := &pb.EnrolMinionResponse{}
	_, err = a.commit.Change(ctx, c, func(tx *state.Tx) (err error) {
		if facts != nil {
			err = o.install(tx, a.gate, facts)
		} else if err = o.record(tx, a.gate, config.Limiter, c.Frontend); err != nil && errkind.Of(err) != errkind.Exhausted {
			err = errkind.Conflict.Wrap(err)
		}
		reply.State = state.FindKey(tx.Minion(o.id), o.key.Identity).GetState()
		return err
	})
	if question.Ask(); question != nil && err == nil {
		question.Await(ctx, slot)
		reply.State, err = state.Read(ctx, a.db, func(v *state.View) pb.State { return state.FindKey(v.Minion(o.id), o.key.Identity).GetState() })
	}
	if ruled.Fits() {
		a.gate.NoteAttempt(ctx, ruled, err)
	}
	return reply, a.commit.NoteConflict(ctx, c, pb.Kind_KIND_SALT, o.id, err)
}

// Accept admits Salt keys that minions have offered.
func (a *Authority) Accept(ctx context.Context, c Caller, s *pb.Selection) (*pb.Decision, error) {
	return a.admit(ctx, c, s, rules{pb.Kind_KIND_SALT: saltRule(keystore.Claims.Accept, func(tx *state.Tx, old, next *pb.Minion, _ string) error {
		return a.gate.AcceptKey(tx, old.GetId(), state.Claims(old), state.AcceptedKey(next).GetIdentity(), admission.Admin{Caller: c}).Reason
	})})
}

// Preseed accepts a key for the one id of a selection, whether or not its minion has offered it.
// It takes the id from no accepted key, and undoes no revocation.
func (a *Authority) Preseed(ctx context.Context, c Caller, s *pb.Selection, text string) (*pb.Decision, error) {
	if len(s.GetTargets()) != 1 {
		return nil, errkind.Invalid.Errorf("a public key belongs to one minion; give exactly one id")
	}
	o := newOffer(s.GetTargets()[0].GetName(), []byte(text), admission.SaltLists{})
	if o.refusal != nil {
		return nil, errkind.Invalid.Wrap(o.refusal)
	}
	return a.admit(ctx, c, s, rules{pb.Kind_KIND_SALT: func(tx *state.Tx, _ *pb.Target) verdict {
		changes := state.AcceptedKey(tx.Minion(o.id)).GetIdentity() != o.key.Identity
		if changes {
			if err := o.install(tx, a.gate, admission.Admin{Caller: c, Detail: "a pre-seeded key", Preseeds: true}); err != nil {
				return refused(err)
			}
		}
		return done(changes, keystore.Fingerprint(state.AcceptedKey(tx.Minion(o.id)).GetText()), "")
	}})
}

// AcceptNewKey accepts a key that an admin brings. It reports false, and changes
// nothing, if the id has an accepted key that it was not told to replace.
func (a *Authority) AcceptNewKey(ctx context.Context, c Caller, id, text string, replace bool) (stored bool, err error) {
	if err := errors.Join(c.Require(pb.Role_ROLE_ADMIN), c.RequireNames(id)); err != nil {
		return false, err
	}
	o := newOffer(id, []byte(text), admission.SaltLists{})
	if o.refusal != nil {
		return false, errkind.Invalid.Wrap(o.refusal)
	}
	_, err = a.commit.Change(ctx, c, func(tx *state.Tx) error {
		if stored = replace || state.AcceptedKey(tx.Minion(id)) == nil; !stored {
			return nil
		}
		return o.install(tx, a.gate, admission.Admin{Caller: c, Detail: "a new key"})
	})
	return stored && err == nil, err
}

// keyWriter stores what a decision with a fingerprint has made of a Salt id, or else fails and writes nothing.
type keyWriter func(tx *state.Tx, old, next *pb.Minion, fingerprint string) error

func putKeys(tx *state.Tx, _, next *pb.Minion, _ string) error {
	return admission.PutKeys(tx, next, "")
}

// saltRule makes a rule of one of keystore's decisions.
func saltRule(decision func(claims keystore.Claims, fingerprint string) (keystore.Claims, error), write keyWriter) rule {
	return func(tx *state.Tx, target *pb.Target) verdict {
		minion, fingerprint := tx.Minion(target.GetName()), target.GetFingerprint()
		if minion == nil {
			return notFound
		}
		claims, err := decision(state.Claims(minion), fingerprint)
		next := tx.WithClaims(minion.GetId(), minion, claims)
		if err == nil {
			err = write(tx, minion, next, fingerprint)
		}
		if err != nil {
			v := refused(err)
			v.beside = errors.Is(err, keystore.ErrNoKey) || errors.Is(err, keystore.ErrKeyChanged)
			return v
		}
		closed, events := recovery.CloseDecided(tx, minion, claims, fingerprint), state.KeyEvents(minion, next)
		if len(events) == 0 {
			if held, ok := claims.Mirror(); ok && fingerprint == "" {
				fingerprint = keystore.Fingerprint(held.Text)
			}
			return done(closed, fingerprint, "")
		}
		// Of several keys, the decision was about the one that is let in, or else the one that no longer is.
		if was, now := state.AcceptedKey(minion), state.AcceptedKey(next); was.GetIdentity() != now.GetIdentity() {
			return done(true, keystore.Fingerprint(cmp.Or(now, was).GetText()), "")
		}
		return done(true, events[0].GetFingerprint(), "")
	}
}
