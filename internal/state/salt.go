package state

import (
	"crypto/sha256"
	"crypto/subtle"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/keystore"
)

var claimStates = map[pb.State]keystore.State{
	pb.State_STATE_PENDING:  keystore.Pending,
	pb.State_STATE_ACCEPTED: keystore.Accepted,
	pb.State_STATE_REJECTED: keystore.Rejected,
	pb.State_STATE_DENIED:   keystore.Denied,
}

// Minion returns the keys under a Salt id.
func (v *View) Minion(id string) *pb.Minion { return get[pb.Minion](v, minionPrefix+id) }

// Minions returns a page of minions. r.States must be Salt's.
func (v *View) Minions(r Range) []*pb.Minion { return readRange[pb.Minion](v, minionPrefix, r) }

// Claims returns a minion's keys in the form that Salt's rules work on.
func Claims(minion *pb.Minion) keystore.Claims {
	var claims keystore.Claims
	for _, key := range minion.GetKeys() {
		claims = append(claims, keystore.Claim{Identity: key.GetIdentity(), Text: key.GetText(), State: claimStates[key.GetState()]})
	}
	return claims
}

// KeyState returns the stored form of a Salt state.
func KeyState(s keystore.State) pb.State {
	for stored, known := range claimStates {
		if known == s {
			return stored
		}
	}
	return pb.State_STATE_UNSPECIFIED
}

// FindKey returns a minion's key with this identity, or nil.
func FindKey(minion *pb.Minion, identity string) *pb.SaltKey {
	for _, key := range minion.GetKeys() {
		if key.GetIdentity() == identity {
			return key
		}
	}
	return nil
}

// PutMinion replaces a minion. One without keys frees the id.
func (tx *Tx) PutMinion(minion *pb.Minion) {
	tx.record(&pb.Record{Value: &pb.Record_Minion{Minion: minion}})
}

func (tx *Tx) applyMinion(minion *pb.Minion) {
	old := tx.Minion(minion.GetId())
	tx.reindex(minion.GetId(), minionStates(old), minionStates(minion))
	digest := tx.KeysDigest()
	toggleKeys(digest, old)
	toggleKeys(digest, minion)
	tx.w.Put(keysDigestKey, digest)
	if len(minion.GetKeys()) == 0 {
		tx.w.Delete(minionPrefix + minion.GetId())
		tx.w.Delete(seenKey(pb.Kind_KIND_SALT, minion.GetId()))
		return
	}
	tx.put(minionPrefix+minion.GetId(), minion)
}

// KeysDigest sums up every Salt key and its state, so that a replica can be compared
// with the authority. It shows accidents, and is no proof against an attacker.
func (v *View) KeysDigest() []byte {
	digest := make([]byte, sha256.Size)
	copy(digest, v.r.Get(keysDigestKey))
	return digest
}

// toggleKeys adds a minion's keys to a digest, or takes them out again.
func toggleKeys(digest []byte, minion *pb.Minion) {
	for _, key := range minion.GetKeys() {
		sum := sha256.Sum256(fmt.Appendf(nil, "%s\x00%d\x00%s", minion.GetId(), key.GetState(), key.GetText()))
		subtle.XORBytes(digest, digest, sum[:])
	}
}

func minionStates(minion *pb.Minion) []pb.State {
	var states []pb.State
	for _, key := range minion.GetKeys() {
		if !slices.Contains(states, key.GetState()) {
			states = append(states, key.GetState())
		}
	}
	return states
}

// Master returns the key of the Salt master beside a frontend.
func (v *View) Master(frontend string) *pb.Master { return get[pb.Master](v, masterPrefix+frontend) }

// MasterSigning returns the public half of the key that signs the keys of masters.
func (v *View) MasterSigning() *pb.MasterSigning { return get[pb.MasterSigning](v, masterSigningKey) }

// SigningOf is MasterSigning with the public key that signs one master, which differs once a rotation has moved that.
func (v *View) SigningOf(master *pb.Master) *pb.MasterSigning {
	signing := v.MasterSigning()
	if master.GetMoved() && signing.GetNextKey() != "" {
		signing.FormerKeys = append(signing.FormerKeys, signing.GetPublicKey())
		signing.PublicKey, signing.Certificate = signing.GetNextKey(), nil
	}
	return signing
}

// SigningForMinions returns the signing key that a new minion is to verify by, or nil. It is
// nil too while the masters cannot have a signature by it, since such a minion would refuse them.
func (v *View) SigningForMinions(now time.Time) *pb.MasterSigning {
	signing := v.MasterSigning()
	if signing.GetGenerated() && !signing.GetUsed() && len(v.LiveMasters(now)) > 0 {
		return nil
	}
	return signing
}

// PutMaster replaces a frontend's master. One without text and order removes it.
func (tx *Tx) PutMaster(master *pb.Master) {
	tx.record(&pb.Record{Value: &pb.Record_Master{Master: master}})
}

// PutMasterSigning replaces the public half of the key that signs the keys of masters.
func (tx *Tx) PutMasterSigning(signing *pb.MasterSigning) {
	tx.record(&pb.Record{Value: &pb.Record_MasterSigning{MasterSigning: signing}})
}

func (tx *Tx) applyMaster(master *pb.Master) {
	if master.GetText() == "" && master.GetOrder() == pb.MasterOrder_MASTER_ORDER_UNSPECIFIED {
		tx.w.Delete(masterPrefix + master.GetFrontend())
		return
	}
	tx.put(masterPrefix+master.GetFrontend(), master)
}

// LiveMasters returns the masters beside the frontends that can still call.
func (v *View) LiveMasters(now time.Time) (masters []*pb.Master) {
	for _, name := range v.Holders(pb.Role_ROLE_FRONTEND) {
		master := v.Master(name)
		if master.GetText() != "" && len(v.LiveCertificates(pb.Role_ROLE_FRONTEND, name, now)) > 0 {
			masters = append(masters, master)
		}
	}
	return masters
}

// SoleMaster returns the master whose key a new minion can be told to expect. It is
// nil unless all live masters have one and the same key.
func (v *View) SoleMaster(now time.Time) (sole *pb.Master) {
	for _, master := range v.LiveMasters(now) {
		if sole != nil && sole.GetIdentity() != master.GetIdentity() {
			return nil
		}
		if sole.GetCertificate() == nil {
			sole = master
		}
	}
	return sole
}

// WithClaims returns the record for new claims, keeping what old knows of each key.
func (tx *Tx) WithClaims(id string, old *pb.Minion, claims keystore.Claims) *pb.Minion {
	next := &pb.Minion{Id: id}
	for _, claim := range claims {
		was := FindKey(old, claim.Identity)
		key := &pb.SaltKey{Identity: claim.Identity, Text: claim.Text, State: KeyState(claim.State), Since: was.GetSince(), SeenBy: was.GetSeenBy(), Terms: was.GetTerms(), Rule: was.GetRule()}
		if key.GetState() != was.GetState() {
			key.Since = timestamppb.New(tx.Now())
		}
		key.Disputed, key.Compromised = was.GetDisputed(), was.GetCompromised() || was == nil && tx.Compromised(claim.Identity)
		next.Keys = append(next.Keys, key)
	}
	return next
}

// ReplacedKey returns the key that was rejected in the change that accepted an id's present one, or nil.
func ReplacedKey(minion *pb.Minion) *pb.SaltKey {
	for _, key := range minion.GetKeys() {
		if accepted := AcceptedKey(minion); accepted != nil && key.GetState() == pb.State_STATE_REJECTED && proto.Equal(key.GetSince(), accepted.GetSince()) {
			return key
		}
	}
	return nil
}

// KeyEvents describes the difference between two records of one id.
func KeyEvents(old, next *pb.Minion) []*pb.Event {
	var events []*pb.Event
	add := func(action pb.Action, key *pb.SaltKey, detail string) {
		events = append(events, KeyEvent(action, next.GetId(), key, detail))
	}
	for _, was := range old.GetKeys() {
		if FindKey(next, was.GetIdentity()) == nil {
			add(pb.Action_ACTION_CLEANED, was, "it was "+display.Word(was.GetState()))
		}
	}
	for _, key := range next.GetKeys() {
		switch was := FindKey(old, key.GetIdentity()); {
		case key.GetCompromised() && was != nil && !was.GetCompromised():
			add(pb.Action_ACTION_REVOKED, key, RevocationReasons[ReasonKeyCompromise])
		case key.GetState() == was.GetState():
			if key.GetText() != was.GetText() {
				add(pb.Action_ACTION_RESPELLED, key, "")
			}
		case key.GetState() == pb.State_STATE_ACCEPTED:
			add(pb.Action_ACTION_ACCEPTED, key, "")
		case key.GetState() == pb.State_STATE_DENIED:
			add(pb.Action_ACTION_OFFERED, key, "denied, because another key has this id")
		case key.GetState() == pb.State_STATE_PENDING:
			add(pb.Action_ACTION_OFFERED, key, "")
		case was.GetState() == pb.State_STATE_ACCEPTED:
			add(pb.Action_ACTION_REVOKED, key, "")
		default:
			add(pb.Action_ACTION_REJECTED, key, "")
		}
	}
	return events
}

// KeyEvent describes an action on a Salt key.
func KeyEvent(action pb.Action, id string, key *pb.SaltKey, detail string) *pb.Event {
	return &pb.Event{Action: action, Kind: pb.Kind_KIND_SALT, Name: id, Fingerprint: keystore.Fingerprint(key.GetText()), Detail: detail}
}

// AcceptedKey returns the key that masters let in, or nil.
func AcceptedKey(minion *pb.Minion) *pb.SaltKey {
	accepted, _ := Claims(minion).Accepted()
	return FindKey(minion, accepted.Identity)
}

// latestChanges bounds how much of a name's history is read inside the write lock.
const latestChanges = 16

// HasSaltEvent reports whether the log has one of these actions on a key of an id.
func (v *View) HasSaltEvent(id string, actions ...pb.Action) bool {
	for item := range v.Recent(id) {
		if item.GetEvent().GetKind() == pb.Kind_KIND_SALT && slices.Contains(actions, item.GetEvent().GetAction()) {
			return true
		}
	}
	return false
}

// WasCleaned reports whether a key was ever removed from an id. It reads the
// logged records, because an event's fingerprint would miss another spelling.
func (v *View) WasCleaned(id, identity string) bool {
	if !v.HasSaltEvent(id, pb.Action_ACTION_CLEANED) {
		return false
	}
	goneLater := false
	for record := range v.recentRecords(id) {
		if record.GetMinion().GetId() != id {
			continue
		}
		holds := FindKey(record.GetMinion(), identity) != nil
		if holds && goneLater {
			return true
		}
		goneLater = !holds
	}
	return false
}

// SaltRevocations returns the recent revocations of an id's keys. Only these
// tell a key that was once accepted from an unauthenticated client's, as both end up rejected.
func (v *View) SaltRevocations(id string) []*pb.HistoryItem {
	return slices.DeleteFunc(v.History(id, latestChanges), func(item *pb.HistoryItem) bool {
		return item.GetEvent().GetKind() != pb.Kind_KIND_SALT || item.GetEvent().GetAction() != pb.Action_ACTION_REVOKED
	})
}

// ReachedStateBy returns the action that gave a Salt key its state. It tells a key that was
// revoked from one that was never accepted, since both end up rejected.
func (v *View) ReachedStateBy(id string, key *pb.SaltKey) (action pb.Action) {
	fingerprint := keystore.Fingerprint(key.GetText())
	for item := range v.Recent(id) {
		switch event, then := item.GetEvent(), item.GetTime().AsTime().Equal(key.GetSince().AsTime()); {
		case !then && action != pb.Action_ACTION_UNSPECIFIED:
			return action
		case event.GetKind() != pb.Kind_KIND_SALT || !then || event.GetAction() == pb.Action_ACTION_SETTLED:
		case event.GetFingerprint() == fingerprint:
			return event.GetAction()
		case action != pb.Action_ACTION_REVOKED:
			// The key may have been respelled since, which changes its fingerprint.
			action = event.GetAction()
		}
	}
	return action
}
