package state

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/x509"
	"fmt"
	"iter"
	"maps"
	"math/big"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

// Epoch returns the record of the latest restore, or nil.
func (v *View) Epoch() *pb.Epoch { return get[pb.Epoch](v, epochKey) }

// PutEpoch records a restore, or a higher floor for CRL numbers. Each issuer's CRL is then due.
func (tx *Tx) PutEpoch(epoch *pb.Epoch) { tx.record(&pb.Record{Value: &pb.Record_Epoch{Epoch: epoch}}) }

func (tx *Tx) applyEpoch(epoch *pb.Epoch) {
	tx.put(epochKey, epoch)
	for _, id := range tx.Chain().GetIssuerIds() {
		tx.putNumber(revokedAtPrefix+id, tx.Head().Revision+1)
	}
}

// RaiseCRLGeneration puts the set of CRLs past a generation that frontends may have seen.
func (tx *Tx) RaiseCRLGeneration(seen uint64) {
	set := tx.CRLs()
	tx.putCRLSet(&pb.CRLSet{Generation: max(set.GetGeneration(), seen) + 1, Crls: set.GetCrls()})
}

// AboveFloor returns the list that the next CRL has to follow: previous, which
// may be nil, with its number raised if a restore calls for that.
func AboveFloor(previous *x509.RevocationList, epoch *pb.Epoch) *x509.RevocationList {
	floor := new(big.Int).SetBytes(epoch.GetCrlFloor())
	switch {
	case epoch == nil || previous != nil && previous.Number != nil && previous.Number.Cmp(floor) >= 0:
		return previous
	case previous == nil:
		return &x509.RevocationList{Number: floor}
	}
	return &x509.RevocationList{Number: floor, ThisUpdate: previous.ThisUpdate}
}

func waiverKey(epochID, lossID string) string { return waiverPrefix + epochID + "/" + lossID }

// Waived reports whether a loss was closed for this epoch, whatever the records say.
func (v *View) Waived(loss *pb.Loss) bool {
	return v.r.Get(waiverKey(v.Epoch().GetId(), LossID(loss))) != nil
}

// ForgottenError refuses a frontend or an admin whose certificate a restore lost.
// It is no revocation, so a frontend goes on serving meanwhile.
type ForgottenError struct {
	Certificate, Issuer *x509.Certificate
	// Undone means that the restore lost the issuer too.
	Undone bool
}

func (e *ForgottenError) Error() string { return e.Unwrap().Error() }

func (e *ForgottenError) Unwrap() error {
	cause := "is newer than the backup that the authority was restored from"
	if e.Undone {
		cause = fmt.Sprintf("comes from the CA %q, whose rotation was undone when the authority was restored from a backup", e.Issuer.Subject.CommonName)
	}
	return errkind.Forbidden.Errorf("the certificate of %q %s, so it has no role; get a new token from `fleetpki token create` (with --replace if the name is on record), "+
		"remove only the frontend or admin directory inside --dir, and join again", e.Certificate.Subject.CommonName, cause)
}

// IsUndone reports whether a CA was made in the time that the restore of an epoch lost.
func IsUndone(issuer *x509.Certificate, epoch *pb.Epoch) bool {
	made := issuer.NotBefore.Add(ca.Backdate)
	return epoch != nil && !made.Before(epoch.GetBackupTime().AsTime().Truncate(time.Second)) && made.Before(epoch.GetBegan().AsTime())
}

// checkNotForgotten is for a certificate that is not on record. ours is false if its issuer is not, either.
func (v *View) checkNotForgotten(cert, issuer *x509.Certificate, ours bool) error {
	epoch := v.Epoch()
	if epoch == nil || !slices.ContainsFunc(cert.URIs, peerid.Reserved) || !ours && !IsUndone(issuer, epoch) {
		return nil
	}
	return &ForgottenError{cert, issuer, !ours}
}

// LossState returns what was lost: a revocation, a signing or an acceptance.
func LossState(loss *pb.Loss) pb.State {
	switch {
	case loss.GetIssuance() != nil && loss.GetIssuance().GetRevocation() == nil:
		return pb.State_STATE_SIGNED
	case loss.GetIssuance() == nil && loss.GetKey().GetState() == pb.State_STATE_ACCEPTED:
		return pb.State_STATE_ACCEPTED
	default:
		return pb.State_STATE_REVOKED
	}
}

// IsRevocation reports whether a loss is one that frontends enforce.
func IsRevocation(loss *pb.Loss) bool { return LossState(loss) == pb.State_STATE_REVOKED }

// LossID is the same for one loss on every frontend. Revocations sort first.
func LossID(loss *pb.Loss) string {
	prefix := "revoked/"
	if !IsRevocation(loss) {
		prefix = "unknown/"
	}
	if i := loss.GetIssuance(); i != nil {
		return prefix + issuancePrefix + serialKey(i.GetIssuerId(), i.GetSerial())
	}
	return prefix + minionPrefix + loss.GetMinionId() + "/" + loss.GetKey().GetIdentity()
}

// LossName returns the certname, minion id or member's name that a loss is about.
func LossName(loss *pb.Loss) string {
	return cmp.Or(loss.GetIssuance().GetGrant().GetName(), loss.GetMinionId())
}

// Knows reports whether the certificate or key of a loss is on record.
func (v *View) Knows(loss *pb.Loss) bool {
	if i := loss.GetIssuance(); i != nil {
		return v.Issuance(i.GetIssuerId(), i.GetSerial()) != nil
	}
	return FindKey(v.Minion(loss.GetMinionId()), loss.GetKey().GetIdentity()) != nil
}

// Resolved reports whether a loss was decided again, was let stand, or no longer matters.
func (v *View) Resolved(loss *pb.Loss, now time.Time) bool {
	if v.Waived(loss) {
		return true
	}
	if lost := loss.GetIssuance(); lost != nil {
		known := v.Issuance(lost.GetIssuerId(), lost.GetSerial())
		return known.GetRevocation() != nil || known != nil && !IsRevocation(loss) ||
			lost.GetNotAfter() != nil && now.After(lost.GetNotAfter().AsTime()) || !slices.Contains(v.Chain().GetIssuerIds(), lost.GetIssuerId())
	}
	key := FindKey(v.Minion(loss.GetMinionId()), loss.GetKey().GetIdentity())
	return key == nil && loss.GetOnRecord() || key.GetState() == pb.State_STATE_REJECTED || key.GetState() == pb.State_STATE_ACCEPTED && !IsRevocation(loss)
}

// Losses returns what this replica knows and a restored one lacks.
func (v *View) Losses(restored *View, now time.Time) []*pb.Loss {
	var losses []*pb.Loss
	add := func(loss *pb.Loss) {
		if loss.OnRecord = restored.Knows(loss); !restored.Resolved(loss, now) {
			losses = append(losses, loss)
		}
	}
	for key, value := range v.r.Scan(issuancePrefix, "") {
		switch i := decode[pb.Issuance](v, key, value); {
		case i.GetRevocation().GetReason() == ReasonKeyCompromise:
			add(&pb.Loss{Issuance: i, Certificate: v.servedAs(i)})
		case i.GetRevocation() != nil:
			add(&pb.Loss{Issuance: i})
		case i.GetListener() || restored.r.Get(key) != nil:
		case i.GetGrant().GetRole() == pb.Role_ROLE_AGENT:
			add(&pb.Loss{Issuance: i, Certificate: v.servedAs(i)})
		case i.GetGrant().GetRole() == pb.Role_ROLE_FRONTEND:
			add(&pb.Loss{Issuance: i})
		}
	}
	epoch := restored.Epoch()
	backedUp, began := epoch.GetBackupTime().AsTime(), epoch.GetBegan().AsTime()
	for key, value := range v.r.Scan(minionPrefix, "") {
		minion := decode[pb.Minion](v, key, value)
		for _, k := range minion.GetKeys() {
			// An older decision is in the backup, so a difference is the new epoch's own doing.
			if decided := k.GetState() == pb.State_STATE_ACCEPTED || k.GetState() == pb.State_STATE_REJECTED; decided && !k.GetSince().AsTime().Before(backedUp) {
				add(&pb.Loss{MinionId: minion.GetId(), Key: k})
			}
		}
	}
	for key, value := range restored.r.Scan(minionPrefix, "") {
		minion := decode[pb.Minion](restored, key, value)
		for _, k := range minion.GetKeys() {
			had, since := FindKey(v.Minion(minion.GetId()), k.GetIdentity()), k.GetSince().AsTime()
			if k.GetState() != pb.State_STATE_ACCEPTED || had.GetState() == pb.State_STATE_ACCEPTED || since.After(backedUp) && !since.Before(began) || v.missed(minion.GetId(), k) {
				continue
			}
			add(&pb.Loss{MinionId: minion.GetId(), Key: &pb.SaltKey{Identity: k.GetIdentity(), Text: k.GetText(), State: had.GetState(), Compromised: had.GetCompromised()}})
		}
	}
	return losses
}

// missed is for a replica whose own history began with an earlier restore. It reports whether a key
// was accepted in the time which that restore lost. If so, the replica lacks the key because that
// backup was too old, and not because anybody deleted it.
func (v *View) missed(id string, accepted *pb.SaltKey) bool {
	epoch, since := v.Epoch(), accepted.GetSince().AsTime()
	return since.After(epoch.GetBackupTime().AsTime()) && since.Before(epoch.GetBegan().AsTime()) && !v.Waived(&pb.Loss{MinionId: id, Key: accepted})
}

// servedAs returns the certificate of an issuance, if it is its host's latest.
func (v *View) servedAs(i *pb.Issuance) []byte {
	cert, err := x509.ParseCertificate(v.Host(i.GetGrant().GetName()).GetCertificate())
	if err != nil || !slices.Equal(cert.SerialNumber.Bytes(), i.GetSerial()) {
		return nil
	}
	return cert.Raw
}

// DenyList enforces at a frontend the revocations that a restore lost, each until the
// authority has resolved it. It never changes once made.
type DenyList struct {
	// Both are by the key that the certificate or the minion has in the store.
	certificates map[string]*pb.Loss
	keys         map[string][]*pb.Loss
	holders      map[holder][]*pb.Loss
}

type holder struct {
	role pb.Role
	name string
}

func holderOf(i *pb.Issuance) holder { return holder{i.GetGrant().GetRole(), i.GetGrant().GetName()} }

// NewDenyList returns the list of the revocations among losses.
func NewDenyList(losses []*pb.Loss) *DenyList {
	d := &DenyList{map[string]*pb.Loss{}, map[string][]*pb.Loss{}, map[holder][]*pb.Loss{}}
	for _, loss := range losses {
		switch i := loss.GetIssuance(); {
		case !IsRevocation(loss):
		case i == nil:
			key := minionPrefix + loss.GetMinionId()
			d.keys[key] = append(d.keys[key], loss)
		default:
			d.certificates[serialKey(i.GetIssuerId(), i.GetSerial())] = loss
			if loss.GetOnRecord() {
				// The restored authority would renew it, which must not get it off the list.
				d.holders[holderOf(i)] = append(d.holders[holderOf(i)], loss)
			}
		}
	}
	return d
}

// Check refuses a peer of db whose certificate is denied.
func (d *DenyList) Check(ctx context.Context, db *DB, peer Peer) error {
	if peer.Certificate == nil {
		return nil
	}
	losses := slices.Clone(d.holders[holderOf(peer.Issuance)])
	for _, id := range db.Trust().issuerIDs() {
		if loss := d.certificates[serialKey(id, peer.Certificate.SerialNumber.Bytes())]; loss != nil {
			losses = append(losses, loss)
		}
	}
	if len(losses) == 0 {
		return nil
	}
	return db.View(ctx, func(v *View) error {
		if !slices.ContainsFunc(losses, func(loss *pb.Loss) bool { return !v.Resolved(loss, time.Time{}) }) {
			return nil
		}
		return errkind.Unauthenticated.Errorf("the certificate of %q was revoked before the authority was restored from a backup; ask an admin to let it enrol again", peer.Certificate.Subject.CommonName)
	})
}

// Cover makes the denied Salt keys read as rejected in a view.
func (d *DenyList) Cover(v *View) {
	if len(d.keys) > 0 {
		v.r = denyingReader{v.r, d}
	}
}

type denyingReader struct {
	store.Reader
	list *DenyList
}

func (r denyingReader) Get(key string) []byte {
	value, denied, minion := r.Reader.Get(key), r.list.keys[key], &pb.Minion{}
	if value == nil || denied == nil || proto.Unmarshal(value, minion) != nil {
		return value
	}
	plain := &View{r: r.Reader}
	for _, loss := range denied {
		if k := FindKey(minion, loss.GetKey().GetIdentity()); k != nil && !plain.Waived(loss) {
			k.State = pb.State_STATE_REJECTED
		}
	}
	value, _ = proto.Marshal(minion) // It has just been decoded.
	return value
}

// Keeping returns t with these lists, by issuer id, in place of its own. It is
// to be served after previous, which may be nil.
func (t *Trust) Keeping(lists map[string]*x509.RevocationList, previous *Trust, now time.Time) *Trust {
	kept := *t
	kept.Lists, kept.CRLs = maps.Clone(t.Lists), Document{}
	for _, cert := range t.Chain.Certificates() {
		id := ca.IssuerID(cert)
		if list := lists[id]; list != nil {
			kept.Lists[id] = &List{RevocationList: list}
			// Users tell by the generation that the CRLs have changed, so it must
			// differ from the one that they see once the kept list is let go.
			kept.Generation = t.Generation - 1
		}
		kept.CRLs.PEM = append(kept.CRLs.PEM, ca.EncodeCRL(kept.Lists[id].Raw)...)
	}
	return kept.datedFrom(previous, now)
}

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

// PutHandedOver notes, outside the log, that it has.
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
	return v.spellings(lossPrefix, "", FoldCase(name))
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
	for _, key := range []string{v.withdrawalKey(kind, name), v.withdrawalKey(pb.Kind_KIND_UNSPECIFIED, FoldCase(name))} {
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
