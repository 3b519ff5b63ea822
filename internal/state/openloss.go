package state

import (
	"crypto/sha256"
	"fmt"
	"iter"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
)

// The authority keeps the losses that frontends have handed over, outside the log. Those of
// frontends' own certificates have a table to themselves, since nothing but a join or a
// revocation resolves them.

// maxWithdrawnName is the length of the longest certname or minion id.
const maxWithdrawnName = 255

// OpenLossID names a loss among those that were handed over, and sorts by its name.
func OpenLossID(loss *pb.Loss) string { return LossName(loss) + "\x00" + LossID(loss) }

func openLossKey(loss *pb.Loss) string {
	if !IsRevocation(loss) && loss.GetIssuance().GetGrant().GetRole() == pb.Role_ROLE_FRONTEND {
		return forgottenPrefix + OpenLossID(loss)
	}
	return lossPrefix + OpenLossID(loss)
}

// OpenLossCount returns how many losses are stored. Some may have been resolved by other decisions.
func (v *View) OpenLossCount() uint64 { return v.number(lossCountKey) }

// OpenLoss returns what is stored of a loss, or nil.
func (v *View) OpenLoss(loss *pb.Loss) *pb.OpenLoss { return get[pb.OpenLoss](v, openLossKey(loss)) }

// OpenLossByID is OpenLoss for the losses that an admin can settle.
func (v *View) OpenLossByID(id string) *pb.OpenLoss { return get[pb.OpenLoss](v, lossPrefix+id) }

// OpenLosses yields the stored losses after an id: those of one name, or all if it is empty.
func (v *View) OpenLosses(name, after string) iter.Seq[*pb.OpenLoss] {
	return v.scanLosses(lossPrefix, name, after)
}

// ForgottenCertificates yields the certificates of a frontend that are newer than the backup.
func (v *View) ForgottenCertificates(frontend string) iter.Seq[*pb.OpenLoss] {
	return v.scanLosses(forgottenPrefix, frontend, "")
}

// ForgottenFrontends returns the names that have such certificates.
func (v *View) ForgottenFrontends() (names []string) {
	for l := range v.ForgottenCertificates("") {
		names = append(names, LossName(l.GetLoss()))
	}
	return slices.Compact(names)
}

func (v *View) scanLosses(table, name, after string) iter.Seq[*pb.OpenLoss] {
	return func(yield func(*pb.OpenLoss) bool) {
		// Every revocation asks, and there are rarely any.
		if v.OpenLossCount() == 0 {
			return
		}
		prefix := table
		if name != "" {
			prefix += name + "\x00"
		}
		for key, value := range v.r.Scan(prefix, table+after) {
			if !yield(decode[pb.OpenLoss](v, key, value)) {
				return
			}
		}
	}
}

// StillOpen reports whether no other decision has resolved a stored loss.
func (v *View) StillOpen(l *pb.OpenLoss, now time.Time) bool {
	loss := l.GetLoss()
	if l.GetHeldSince() == nil {
		return !v.Resolved(loss, now)
	}
	key := FindKey(v.Minion(loss.GetMinionId()), loss.GetKey().GetIdentity())
	return key.GetState() == pb.State_STATE_REJECTED && proto.Equal(key.GetSince(), l.GetHeldSince())
}

// PutOpenLoss stores a loss.
func (tx *Tx) PutOpenLoss(l *pb.OpenLoss) {
	key := openLossKey(l.GetLoss())
	if tx.r.Get(key) == nil {
		tx.putNumber(lossCountKey, tx.OpenLossCount()+1)
	}
	tx.put(key, l)
}

// CloseLoss takes a loss off the list, and has frontends let go of it for good.
func (tx *Tx) CloseLoss(loss *pb.Loss) {
	if key := openLossKey(loss); tx.r.Get(key) != nil {
		tx.w.Delete(key)
		tx.putNumber(lossCountKey, tx.OpenLossCount()-1)
	}
	if minion := tx.Minion(loss.GetMinionId()); IsRevocation(loss) && FindKey(minion, loss.GetKey().GetIdentity()).GetState() == pb.State_STATE_ACCEPTED {
		// A frontend that denies the key looks at it again only when its minion is written.
		tx.PutMinion(minion)
	}
	// A certificate's record is final, but a Salt key may yet change.
	if loss.GetIssuance() == nil || !tx.Knows(loss) || !tx.Resolved(loss, time.Time{}) {
		tx.record(&pb.Record{Value: &pb.Record_Waiver{Waiver: &pb.Waiver{EpochId: tx.Epoch().GetId(), LossId: LossID(loss)}}})
	}
}

// HandedOver reports whether a frontend has said all that it remembers of the history before this epoch.
func (v *View) HandedOver(frontend string) bool {
	return string(v.r.Get(handedOverPrefix+frontend)) == v.Epoch().GetId()
}

// AwaitedHandOver returns an unrevoked frontend that has yet to do so, if there is one.
func (v *View) AwaitedHandOver() string {
	for _, frontend := range v.Holders(pb.Role_ROLE_FRONTEND) {
		if last := LastCalling(v.IssuedTo(pb.Role_ROLE_FRONTEND, frontend)); last != nil && last.GetRevocation() == nil && !v.HandedOver(frontend) {
			return frontend
		}
	}
	return ""
}

// PutHandedOver notes, outside the log, that a frontend has handed over.
func (tx *Tx) PutHandedOver(frontend string) {
	tx.w.Put(handedOverPrefix+frontend, []byte(tx.Epoch().GetId()))
}

// ForgetHandOver is for a frontend that joins again, perhaps with other memories.
func (tx *Tx) ForgetHandOver(frontend string) { tx.w.Delete(handedOverPrefix + frontend) }

// LossSpellings returns the names with a stored loss that are name in any letter case.
func (v *View) LossSpellings(name string) []string {
	if v.OpenLossCount() == 0 {
		return nil
	}
	return v.spellings(lossPrefix, "", netaddr.FoldCase(name))
}

func (v *View) withdrawalKey(kind pb.Kind, name string) string {
	return fmt.Sprintf("%s%s/name/%d/%s", withdrawalPrefix, v.Epoch().GetId(), kind, name)
}

func (v *View) withdrawnGlobs() string { return withdrawalPrefix + v.Epoch().GetId() + "/glob/" }

// PutWithdrawal notes a withdrawal outside the log, if the store has ever been restored.
func (tx *Tx) PutWithdrawal(w *pb.Withdrawal) {
	switch {
	case tx.Epoch() == nil:
	case w.GetGlob():
		// A pattern may be longer than a key.
		tx.put(fmt.Sprintf("%s%x", tx.withdrawnGlobs(), sha256.Sum256(fmt.Appendf(nil, "%d %q %q", w.GetKind(), w.GetName(), w.GetAdminPatterns()))), w)
	case len(w.GetName()) <= maxWithdrawnName:
		tx.put(tx.withdrawalKey(w.GetKind(), w.GetName()), w)
	}
}

// Withdrawal returns one that has reached a name since the latest restore, or nil.
// One of no kind reaches its name in any letter case.
func (v *View) Withdrawal(kind pb.Kind, name string) *pb.Withdrawal {
	for _, key := range []string{v.withdrawalKey(kind, name), v.withdrawalKey(pb.Kind_KIND_UNSPECIFIED, netaddr.FoldCase(name))} {
		if w := get[pb.Withdrawal](v, key); w != nil {
			return w
		}
	}
	for key, value := range v.r.Scan(v.withdrawnGlobs(), "") {
		w := decode[pb.Withdrawal](v, key, value)
		if (w.GetKind() == kind || w.GetKind() == pb.Kind_KIND_UNSPECIFIED) && glob.Match(w.GetName(), name) &&
			(len(w.GetAdminPatterns()) == 0 || glob.MatchAny(w.GetAdminPatterns(), name)) {
			return w
		}
	}
	return nil
}
