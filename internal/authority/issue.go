package authority

import (
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/state"
)

// RFC 5280 reason codes.
const (
	reasonSuperseded           = 4
	reasonCessationOfOperation = 5
)

// liveCertificates returns the unexpired, unrevoked certificates of a name.
func liveCertificates(v *state.View, role pb.Role, name string, now time.Time) []*pb.Issuance {
	var live []*pb.Issuance
	for _, issuance := range v.IssuedTo(role, name) {
		if state.IsLive(issuance, now) {
			live = append(live, issuance)
		}
	}
	return live
}

// unrevokedCertificates includes those that have ended. A revocation goes by this list, because
// the date may be wrong even if it was confirmed. The CRL leaves out what has ended.
func unrevokedCertificates(v *state.View, role pb.Role, name string) []*pb.Issuance {
	return liveCertificates(v, role, name, time.Time{})
}

// revokeAll revokes every certificate of a name, and returns how many were not revoked before.
func revokeAll(tx *state.Tx, role pb.Role, name string, reason int32) int {
	unrevoked := unrevokedCertificates(&tx.View, role, name)
	for _, issuance := range unrevoked {
		revokeIssuance(tx, issuance, reason)
	}
	return len(unrevoked) + revokeLost(tx, role, name, reason)
}

func revokeIssuance(tx *state.Tx, issuance *pb.Issuance, reason int32) {
	issuance.Revocation = &pb.Revocation{Time: timestamppb.New(tx.Now()), Reason: reason}
	tx.PutIssuance(issuance)
	grant := issuance.GetGrant()
	tx.Log(&pb.Event{Action: pb.Action_ACTION_REVOKED, Kind: signer.KindOfRole[grant.GetRole()], Name: grant.GetName(), Serial: signer.FormatSerial(issuance.GetSerial()), Detail: revocationReasons[reason]})
}

// revocationReasons are those that fit a leaf certificate and are final.
var revocationReasons = map[int32]string{
	0: "", 1: "key compromise", 3: "affiliation changed", reasonSuperseded: "superseded",
	reasonCessationOfOperation: "cessation of operation", 9: "privilege withdrawn",
}
