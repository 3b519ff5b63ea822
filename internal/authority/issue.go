package authority

import (
	"crypto/x509"
	"encoding/hex"
	"errors"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// RFC 5280 reason codes.
const (
	reasonSuperseded           = 4
	reasonCessationOfOperation = 5
)

var kindOfRole = map[pb.Role]pb.Kind{
	pb.Role_ROLE_AGENT:    pb.Kind_KIND_PUPPET,
	pb.Role_ROLE_FRONTEND: pb.Kind_KIND_FRONTEND,
	pb.Role_ROLE_ADMIN:    pb.Kind_KIND_ADMIN,
}

// draft is a certificate that is signed but not yet on record. Signing happens
// outside the write lock; a draft leaves the process only once it is committed.
type draft struct {
	cert     *x509.Certificate
	issuance *pb.Issuance
}

func (a *Authority) draft(subject ca.Subject, usage ca.Usage, grant *pb.Grant, ttl time.Duration) (draft, error) {
	trust := a.Trust()
	issuer, err := a.keys.issuer(trust.Issuers[0])
	if err != nil {
		return draft{}, err
	}
	from, length := a.span(ttl)
	cert, err := issuer.Within(trust.Chain).Issue(subject, usage, from, length)
	if errors.Is(err, ca.ErrNotAllowed) {
		return draft{}, errkind.Invalid.Wrap(err)
	}
	if err != nil {
		return draft{}, err
	}
	issuance := state.NewIssuance(cert, issuer.Certificate(), grant)
	issuance.Listener = usage == ca.Server
	return draft{cert, issuance}, nil
}

func (a *Authority) draftHost(subject ca.Subject, ttl time.Duration) (draft, error) {
	subject.OCSPURL = a.settings().OCSPURL
	return a.draft(subject, ca.Node, &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: subject.Name}, ttl)
}

// record puts the certificate on record, and logs why it was issued.
func (d draft) record(tx *state.Tx, action pb.Action, detail string) {
	tx.PutIssuance(d.issuance)
	grant := d.issuance.GetGrant()
	tx.Log(&pb.Event{
		Action: action, Kind: kindOfRole[grant.GetRole()], Name: grant.GetName(),
		Fingerprint: ca.Fingerprint(d.cert.Raw), Serial: formatSerial(d.issuance.GetSerial()), Detail: detail,
	})
}

// recordHost also makes the certificate the one that is served for its name.
func (d draft) recordHost(tx *state.Tx, requestDigest []byte, action pb.Action, detail string) {
	d.record(tx, action, detail)
	tx.PutHost(&pb.Host{Name: d.issuance.GetGrant().GetName(), Certificate: d.cert.Raw, Since: timestamppb.New(tx.Now()), RequestDigest: requestDigest})
}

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
	tx.Log(&pb.Event{Action: pb.Action_ACTION_REVOKED, Kind: kindOfRole[grant.GetRole()], Name: grant.GetName(), Serial: formatSerial(issuance.GetSerial()), Detail: revocationReasons[reason]})
}

// revocationReasons are those that fit a leaf certificate and are final.
var revocationReasons = map[int32]string{
	0: "", 1: "key compromise", 3: "affiliation changed", reasonSuperseded: "superseded",
	reasonCessationOfOperation: "cessation of operation", 9: "privilege withdrawn",
}

// formatSerial writes a serial as OpenSSL does.
func formatSerial(serial []byte) string { return strings.ToUpper(hex.EncodeToString(serial)) }
