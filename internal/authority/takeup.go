package authority

import (
	"bytes"
	"context"
	"crypto/x509"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	provedByCRL = "a restore lost that it was revoked; a CRL of this CA proves it"
	// reasonRemoveFromCRL marks an entry that takes a revocation back, by RFC 5280.
	reasonRemoveFromCRL = 8
)

var errForeignCRL = errkind.Invalid.Errorf("the CRL was not signed by a CA of this authority")

// takeUpCRL revokes what a CRL from before the restore lists. Only the CA's signature counts, and not who sent it.
func (a *Authority) takeUpCRL(ctx context.Context, c Caller, der []byte) error {
	trust := a.Trust()
	crl, err := ca.ParseCRL(der)
	if err != nil || trust.Chain.IssuerOfCRL(crl) == nil {
		return errForeignCRL
	}
	issuer := trust.Chain.IssuerOfCRL(crl)
	id := ca.IssuerID(issuer)
	if !signer.IssuesLeaves(trust, id) {
		return nil
	}
	// The list may revoke the very frontend that sent it, and the rest of it holds all the same.
	ctx, c.Peer = context.WithoutCancel(ctx), state.Peer{}
	for page := range slices.Chunk(crl.RevokedCertificateEntries, rpc.MaxTargets) {
		if _, err := a.commit.Change(ctx, c, func(tx *state.Tx) error {
			for _, entry := range page {
				// To list a CA that the restore brought back would stop the whole fleet. A finding tells of it.
				isCA := slices.ContainsFunc(trust.Chain.Certificates(), func(cert *x509.Certificate) bool {
					return cert != issuer && cert.SerialNumber.Cmp(entry.SerialNumber) == 0 && ca.IssuedBy(cert, issuer)
				})
				lost := &pb.Issuance{IssuerId: id, Serial: entry.SerialNumber.Bytes(), Revocation: lostRevocation(&tx.View, entry.RevocationTime, int32(entry.ReasonCode&0xff))}
				if !isCA && entry.ReasonCode != reasonRemoveFromCRL && !tx.Resolved(&pb.Loss{Issuance: lost}, tx.Earliest()) {
					a.revokeAgain(tx, lost, provedByCRL)
				}
			}
			return nil
		}); err != nil {
			return err
		}
	}
	return a.signer.RefreshCRLs(ctx)
}

// lostRevocation is dated before the restore, which tells it from a new decision.
func lostRevocation(v *state.View, at time.Time, reason int32) *pb.Revocation {
	if latest := v.Epoch().GetBegan().AsTime().Add(-time.Second); at.After(latest) || at.Unix() <= 0 {
		at = latest
	}
	if _, known := state.RevocationReasons[reason]; !known {
		reason = 0
	}
	return &pb.Revocation{Time: timestamppb.New(at), Reason: reason}
}

// revokeAgain revokes one serial, and what its holder has obtained with it since the restore.
// It never goes by the name, which may have been given out again. A serial that is not on record
// is stored as lost describes it.
func (a *Authority) revokeAgain(tx *state.Tx, lost *pb.Issuance, detail string) {
	i := tx.Issuance(lost.GetIssuerId(), lost.GetSerial())
	if i.GetRevocation() != nil {
		return
	}
	wasLive := state.IsLive(i, tx.Earliest())
	if i == nil {
		i = lost
	}
	i.Revocation = lost.GetRevocation()
	tx.PutIssuance(i)
	role, name := i.GetGrant().GetRole(), i.GetGrant().GetName()
	tx.Log(&pb.Event{Action: pb.Action_ACTION_REVOKED, Kind: state.KindOfRole[role], Name: name, Serial: state.FormatSerial(i.GetSerial()), Detail: state.RevocationReasons[i.GetRevocation().GetReason()]})
	if i.GetGrant() != nil {
		logTakenUp(tx, i, detail)
	}
	if role == pb.Role_ROLE_AGENT {
		host := tx.Host(name)
		if cert, err := x509.ParseCertificate(host.GetCertificate()); err == nil && bytes.Equal(cert.SerialNumber.Bytes(), i.GetSerial()) {
			host.Revoked, host.Since = true, timestamppb.New(tx.Now())
			tx.PutHost(host)
		}
	}
	if !wasLive || i.GetListener() || role == pb.Role_ROLE_AUTHORITY {
		return
	}
	for _, gain := range slices.Concat(a.withdrawTokens(tx, i), ownGains(tx, role, name)) {
		gain.Revocation = i.GetRevocation()
		a.revokeAgain(tx, gain, "it was obtained with the certificate "+state.FormatSerial(i.GetSerial())+", whose revocation a restore had lost")
	}
}

func logTakenUp(tx *state.Tx, i *pb.Issuance, detail string) {
	tx.Log(&pb.Event{Action: pb.Action_ACTION_SETTLED, Kind: state.KindOfRole[i.GetGrant().GetRole()], Name: i.GetGrant().GetName(), Serial: state.FormatSerial(i.GetSerial()), Detail: detail})
}

// ownGains returns the live certificates that a name has got since the restore with no admin
// involved: its renewals, and for a frontend that is no member any more, its servers' certificates.
func ownGains(tx *state.Tx, role pb.Role, name string) []*pb.Issuance {
	live := tx.LiveCertificates(role, name, tx.Earliest())
	actions := []pb.Action{pb.Action_ACTION_RENEWED}
	if role == pb.Role_ROLE_FRONTEND && !slices.ContainsFunc(live, func(i *pb.Issuance) bool { return !i.GetListener() }) {
		live, actions = append(live, tx.LiveCertificates(pb.Role_ROLE_AGENT, name, tx.Earliest())...), append(actions, pb.Action_ACTION_SIGNED)
	}
	// The dates rule most out, which spares reading the log.
	began := tx.Epoch().GetBegan().AsTime().Truncate(time.Second)
	if live = slices.DeleteFunc(live, func(i *pb.Issuance) bool { return i.GetNotBefore().AsTime().Add(ca.Backdate).Before(began) }); len(live) == 0 {
		return nil
	}
	gained := map[string]bool{}
	for _, action := range actions {
		for _, item := range historySinceRestore(&tx.View, name, action) {
			gained[item.GetEvent().GetSerial()] = action == pb.Action_ACTION_RENEWED || item.GetActor().GetRole() == pb.Role_ROLE_FRONTEND
		}
	}
	return slices.DeleteFunc(live, func(i *pb.Issuance) bool { return !gained[state.FormatSerial(i.GetSerial())] })
}

// withdrawTokens revokes the tokens that were made with an admin's certificate, and returns the certificates
// that they were spent on. A restore voids all tokens, so each of these was made after the revocation.
func (a *Authority) withdrawTokens(tx *state.Tx, admin *pb.Issuance) (gains []*pb.Issuance) {
	if admin.GetGrant().GetRole() != pb.Role_ROLE_ADMIN {
		return nil
	}
	var made []*pb.Token
	for _, t := range tx.Tokens("") {
		if bytes.Equal(t.GetCreatorSerial(), admin.GetSerial()) {
			made = append(made, t)
		}
	}
	for _, t := range made {
		if !t.GetRevoked() {
			revokeToken(tx, t)
		}
		id := token.ID(t.GetPublicKey())
		for _, holder := range tx.Redeemers(id) {
			if cert, err := x509.ParseCertificate(tx.Redemption(id, holder).GetCertificate()); err == nil && a.stillHolds(&tx.View, cert.Raw) {
				gains = append(gains, a.issuanceOf(&tx.View, cert))
			}
		}
	}
	return gains
}
