package state

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"math/big"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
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
	set := tx.StoredCRLs()
	tx.putCRLSet(&pb.CRLSet{Generation: max(set.GetGeneration(), seen) + 1, Crls: set.GetCrls()}, newPages{})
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
	made := ca.SignedAt(issuer.NotBefore)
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
			lost.GetNotAfter() != nil && now.After(lost.GetNotAfter().AsTime()) && !v.isRenewable(known) || !slices.Contains(v.Chain().GetIssuerIds(), lost.GetIssuerId())
	}
	key := FindKey(v.Minion(loss.GetMinionId()), loss.GetKey().GetIdentity())
	return key == nil && loss.GetOnRecord() || key.GetState() == pb.State_STATE_REJECTED || key.GetState() == pb.State_STATE_ACCEPTED && !IsRevocation(loss)
}

// isRenewable reports whether a certificate is the latest of a host, which can renew by its key even after that has ended.
func (v *View) isRenewable(i *pb.Issuance) bool {
	return i.GetGrant().GetRole() == pb.Role_ROLE_AGENT && v.servedAs(i) != nil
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
				loss := &pb.Loss{MinionId: minion.GetId(), Key: k}
				if k.GetState() == pb.State_STATE_ACCEPTED {
					loss.ReplacedIdentity = ReplacedKey(minion).GetIdentity()
				}
				add(loss)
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
