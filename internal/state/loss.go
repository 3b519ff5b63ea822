package state

import (
	"cmp"
	"crypto/x509"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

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

// Settled reports whether a loss was decided again, was let stand, or no longer matters.
func (v *View) Settled(loss *pb.Loss, now time.Time) bool {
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
		if loss.OnRecord = restored.Knows(loss); !restored.Settled(loss, now) {
			losses = append(losses, loss)
		}
	}
	for key, value := range v.r.Scan(issuancePrefix, "") {
		switch i := decode[pb.Issuance](v, key, value); {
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
			add(&pb.Loss{MinionId: minion.GetId(), Key: &pb.SaltKey{Identity: k.GetIdentity(), Text: k.GetText(), State: had.GetState()}})
		}
	}
	return losses
}

// missed reports whether a key was accepted in the time that this history's own restore
// lost. It then lacks the key because it began from an older backup, and not by a decision.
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
