package state

import (
	"cmp"
	"encoding/hex"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// RFC 5280 reason codes.
const (
	// ReasonKeyCompromise means that the key is never admitted again.
	ReasonKeyCompromise        = 1
	ReasonSuperseded           = 4
	ReasonCessationOfOperation = 5
)

// LiveCertificates returns the unexpired, unrevoked certificates of a name.
func (v *View) LiveCertificates(role pb.Role, name string, now time.Time) []*pb.Issuance {
	var live []*pb.Issuance
	for _, issuance := range v.issuedIn(role, name, unrevokedSection) {
		if IsLive(issuance, now) {
			live = append(live, issuance)
		}
	}
	return live
}

// UnrevokedCertificates includes those that have ended. A revocation goes by this list, because
// the date may be wrong even if it was confirmed. The CRL leaves out what has ended.
func (v *View) UnrevokedCertificates(role pb.Role, name string) []*pb.Issuance {
	return v.LiveCertificates(role, name, time.Time{})
}

// RevokeAll revokes every certificate of a name, and returns how many that changed.
func (tx *Tx) RevokeAll(role pb.Role, name string, reason int32) int {
	issuances := tx.UnrevokedCertificates(role, name)
	// A leak may be found only after the revocation, whose reason then changes.
	if reason == ReasonKeyCompromise && len(issuances) == 0 {
		issuances = lastRevoked(tx.IssuedTo(role, name))
	}
	for _, issuance := range issuances {
		tx.Revoke(issuance, reason)
	}
	return len(issuances) + tx.RevokeLost(role, name, reason)
}

// lastRevoked returns the certificates of a name's latest revocation, unless that was for a compromise.
func lastRevoked(revoked []*pb.Issuance) []*pb.Issuance {
	var last time.Time
	for _, i := range revoked {
		if at := i.GetRevocation().GetTime().AsTime(); at.After(last) {
			last = at
		}
	}
	return slices.DeleteFunc(revoked, func(i *pb.Issuance) bool {
		return i.GetRevocation().GetTime().AsTime().Before(last) || i.GetRevocation().GetReason() == ReasonKeyCompromise
	})
}

// Revoke revokes one certificate, and logs that.
func (tx *Tx) Revoke(issuance *pb.Issuance, reason int32) {
	issuance.Revocation = &pb.Revocation{Time: cmp.Or(issuance.GetRevocation().GetTime(), timestamppb.New(tx.Now())), Reason: reason}
	tx.PutIssuance(issuance)
	grant := issuance.GetGrant()
	tx.Log(&pb.Event{Action: pb.Action_ACTION_REVOKED, Kind: KindOfRole[grant.GetRole()], Name: grant.GetName(), Serial: FormatSerial(issuance.GetSerial()), Detail: RevocationReasons[reason]})
}

// RevocationReasons are those that fit a leaf certificate and are final.
var RevocationReasons = map[int32]string{
	0: "", ReasonKeyCompromise: "key compromise", 3: "affiliation changed", ReasonSuperseded: "superseded",
	ReasonCessationOfOperation: "cessation of operation", 9: "privilege withdrawn",
}

// LostCertificates returns those that a name has in a role, that are not on record, and that a frontend has told of.
func (v *View) LostCertificates(role pb.Role, name string) []*pb.Loss {
	stored := v.OpenLosses(name, "")
	if role == pb.Role_ROLE_FRONTEND {
		stored = v.ForgottenCertificates(name)
	}
	var lost []*pb.Loss
	for l := range stored {
		if loss := l.GetLoss(); LossName(loss) == name && HolderRole(loss.GetIssuance().GetGrant().GetRole()) == HolderRole(role) && !v.Knows(loss) {
			lost = append(lost, loss)
		}
	}
	return lost
}

// RevokeLost extends the revocation of a name to its lost certificates, and counts those.
func (tx *Tx) RevokeLost(role pb.Role, name string, reason int32) int {
	lost := tx.LostCertificates(role, name)
	for _, loss := range lost {
		// The serial of a frontend that has not shown its certificate could be anybody's.
		sure := role != pb.Role_ROLE_FRONTEND || loss.GetCertificate() != nil
		if sure && slices.Contains(tx.Chain().GetIssuerIds(), loss.GetIssuance().GetIssuerId()) {
			tx.Revoke(proto.CloneOf(loss.GetIssuance()), reason)
		}
		tx.CloseLoss(loss)
	}
	return len(lost)
}

// HoldsSerials reports whether a name without a host has a live certificate, or
// had one until an admin revoked it, even if a restore lost the host. So such a revocation
// can be repeated, and followed by a clean, like any other.
func (v *View) HoldsSerials(name string, now time.Time) bool {
	if len(v.LostCertificates(pb.Role_ROLE_AGENT, name)) > 0 {
		return true
	}
	if !v.HasIssued(pb.Role_ROLE_AGENT, name) {
		return false
	}
	if len(v.LiveCertificates(pb.Role_ROLE_AGENT, name, now)) > 0 {
		return true
	}
	// A revocation that a restore lost is logged as made, and then as settled.
	settling := false
	for item := range v.Recent(name) {
		switch event := item.GetEvent(); {
		case event.GetKind() != pb.Kind_KIND_PUPPET:
		case event.GetAction() == pb.Action_ACTION_SETTLED:
			if settling = true; v.revokedToKeepOut(name, event.GetSerial()) {
				return true
			}
		case event.GetAction() != pb.Action_ACTION_REVOKED:
			return false
		case !settling:
			return item.GetActor().GetRole() == pb.Role_ROLE_ADMIN
		}
	}
	return false
}

// revokedToKeepOut reports whether a certificate of a name was revoked, other than by a clean or a replacement.
func (v *View) revokedToKeepOut(name, serial string) bool {
	return slices.ContainsFunc(v.issuedIn(pb.Role_ROLE_AGENT, name, revokedSection), func(i *pb.Issuance) bool {
		reason := i.GetRevocation().GetReason()
		return FormatSerial(i.GetSerial()) == serial && reason != ReasonSuperseded && reason != ReasonCessationOfOperation
	})
}

// FreeHost revokes the certificates of a name, and frees the name.
func (tx *Tx) FreeHost(name string, reason int32) {
	tx.RevokeAll(pb.Role_ROLE_AGENT, name, reason)
	host := tx.Host(name)
	if host == nil {
		tx.Log(&pb.Event{Action: pb.Action_ACTION_CLEANED, Kind: pb.Kind_KIND_PUPPET, Name: name})
		return
	}
	tx.PutHost(&pb.Host{Name: name})
	tx.Log(HostEvent(pb.Action_ACTION_CLEANED, host, ""))
}

// KindOfRole is the kind under which the holders of a role are listed.
var KindOfRole = map[pb.Role]pb.Kind{
	pb.Role_ROLE_AGENT:    pb.Kind_KIND_PUPPET,
	pb.Role_ROLE_FRONTEND: pb.Kind_KIND_FRONTEND,
	pb.Role_ROLE_ADMIN:    pb.Kind_KIND_ADMIN,
	pb.Role_ROLE_VIEWER:   pb.Kind_KIND_ADMIN,
}

// MaxSerialBits is far more than any CA uses. RFC 5280 allows 160, but an imported host's may be longer.
const MaxSerialBits = 512

// FormatSerial writes a serial as OpenSSL does.
func FormatSerial(serial []byte) string { return strings.ToUpper(hex.EncodeToString(serial)) }

// HostEvent describes an action on the request or certificate of a host.
func HostEvent(action pb.Action, host *pb.Host, detail string) *pb.Event {
	return &pb.Event{Action: action, Kind: pb.Kind_KIND_PUPPET, Name: host.GetName(), Fingerprint: HostFingerprint(host), Detail: detail}
}
