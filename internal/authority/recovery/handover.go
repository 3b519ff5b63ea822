package recovery

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// These bound what a frontend can make the authority keep in memory, and in its store.
const (
	maxHandedCRL  = 128 << 20
	maxOpenLosses = 1_000_000
)

// HandOver takes what a frontend remembers of the history that a restore lost. The revocations
// on a CRL of this CA are proved, and take effect. The rest is the frontend's word, and waits for an admin.
func (rec *Recovery) HandOver(ctx context.Context, c commit.Caller, parts rpc.Stream[*pb.HandOverRequest]) error {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return err
	}
	frontend := c.Grant.GetName()
	if _, busy := rec.handingOver.LoadOrStore(frontend, true); busy {
		return errkind.Unavailable.Errorf("%s is handing over already; try again shortly", frontend)
	}
	defer rec.handingOver.Delete(frontend)
	first, err := parts.Recv()
	if err != nil || rec.epoch == nil || first.GetEpochId() != rec.epoch.GetId() {
		return errkind.Conflict.Errorf("a hand-over starts with the id of the authority's latest restore")
	}
	var crl []byte
	err = rpc.EachPage(parts, func(part *pb.HandOverRequest) (err error) {
		if crl = append(crl, part.GetCrlPart()...); len(crl) > maxHandedCRL || len(part.GetLosses()) > rpc.MaxTargets {
			return errkind.Invalid.Errorf("a hand-over takes CRLs of up to %d bytes, and %d losses at a time", maxHandedCRL, rpc.MaxTargets)
		}
		if part.GetCrlComplete() {
			crl, err = nil, rec.reapplyCRL(ctx, c, crl)
		}
		if first.GetCrlsOnly() && errors.Is(err, errForeignCRL) {
			return nil
		}
		if err == nil && len(part.GetLosses()) > 0 {
			_, err = rec.commit.Change(ctx, c, func(tx *state.Tx) error { return rec.storeLosses(tx, frontend, part.GetLosses()) })
		}
		return err
	})
	if err == nil && !first.GetCrlsOnly() {
		_, err = rec.commit.Change(ctx, c, func(tx *state.Tx) error {
			tx.PutHandedOver(frontend)
			return nil
		})
	}
	return errors.Join(err, rec.signer.RefreshCRLs(ctx))
}

func (rec *Recovery) storeLosses(tx *state.Tx, frontend string, reported []*pb.Loss) error {
	// An honest frontend says all that it knows at once. One that is stolen later must neither
	// shut minions out, nor leave keys, certificates or frontends of its own making for an admin to adopt.
	first := !tx.HandedOver(frontend)
	for _, said := range reported {
		loss := rec.vetLoss(&tx.View, said)
		if loss == nil || !first && !state.IsRevocation(loss) {
			continue
		}
		l := tx.OpenLoss(loss)
		if l == nil || !tx.StillOpen(l, tx.Earliest()) {
			l = &pb.OpenLoss{Loss: loss}
		}
		switch role, withdrawn := loss.GetIssuance().GetGrant().GetRole(), withdrawnSince(&tx.View, loss); {
		case l.GetHeldSince() == nil && tx.Resolved(loss, tx.Earliest()):
			nameReapplied(tx, loss)
			continue
		case first && withdrawn != nil:
			withdrawLate(tx, loss, withdrawn)
			continue
		case role == pb.Role_ROLE_AUTHORITY:
			// Its certificates are not an admin's to settle, and end within days.
			continue
		case role == pb.Role_ROLE_FRONTEND && !state.IsRevocation(loss) && rejoined(&tx.View, state.LossName(loss)):
			tx.CloseLoss(loss)
			continue
		case tx.OpenLossCount() >= maxOpenLosses:
			return errkind.Exhausted.Errorf("%d losses wait already; run `fleetpki settle`", maxOpenLosses)
		case first && loss.GetIssuance() == nil && state.IsRevocation(loss) && l.GetHeldSince() == nil:
			holdKey(tx, l, frontend)
		case slices.Contains(l.GetFrontends(), frontend):
			continue
		}
		if !slices.Contains(l.GetFrontends(), frontend) {
			l.Frontends = append(l.Frontends, frontend)
		}
		tx.PutOpenLoss(l)
	}
	return nil
}

// holdKey rejects a Salt key until its loss is settled, which every master then enforces.
func holdKey(tx *state.Tx, l *pb.OpenLoss, frontend string) {
	loss := l.GetLoss()
	l.HeldSince, l.HeldFrom = timestamppb.New(tx.Now()), state.FindKey(tx.Minion(loss.GetMinionId()), loss.GetKey().GetIdentity()).GetState()
	putLostKey(tx, loss, pb.State_STATE_REJECTED, "held back until `fleetpki settle`, since "+frontend+" says that a restore lost its revocation")
}

// nameReapplied says whose a serial was that only a CRL has told of. The word of a
// frontend will do for that, as the certificate stays revoked whoever had it.
func nameReapplied(tx *state.Tx, loss *pb.Loss) {
	said := loss.GetIssuance()
	known := tx.Issuance(said.GetIssuerId(), said.GetSerial())
	if known.GetRevocation() == nil || known.GetGrant() != nil || said.GetGrant().GetRole() == pb.Role_ROLE_FRONTEND {
		return
	}
	known.Grant, known.NotAfter, known.KeyIdentity = said.GetGrant(), said.GetNotAfter(), said.GetKeyIdentity()
	tx.PutIssuance(known)
	logReapplied(tx, known, provedByCRL)
}

// vetLoss takes from a frontend no more than the store and the signatures leave open. It returns nil for what is unsound.
func (rec *Recovery) vetLoss(v *state.View, reported *pb.Loss) *pb.Loss {
	if reported.GetIssuance() == nil {
		key, err := keystore.ParseKey([]byte(reported.GetKey().GetText()))
		if err != nil || keystore.CheckID(reported.GetMinionId()) != nil {
			return nil
		}
		return &pb.Loss{MinionId: reported.GetMinionId(), OnRecord: reported.GetOnRecord(), ReplacedIdentity: commit.Clip(reported.GetReplacedIdentity(), 64), Key: &pb.SaltKey{
			Identity: key.Identity, Text: key.Text, State: reported.GetKey().GetState(), Compromised: reported.GetKey().GetCompromised(),
			Rule: commit.Clip(reported.GetKey().GetRule(), 64), Terms: vetTerms(reported.GetKey().GetTerms(), 0),
		}}
	}
	said := reported.GetIssuance()
	issuer, serial := rec.db.Trust().Chain.Find(said.GetIssuerId()), said.GetSerial()
	if issuer == nil || len(serial) > state.MaxSerialBits/8 || !v.Knows(reported) && (len(serial) == 0 || serial[0] == 0) {
		return nil
	}
	l := &pb.Loss{Issuance: v.Issuance(said.GetIssuerId(), serial)}
	if l.OnRecord = l.GetIssuance().GetGrant() != nil; !l.GetOnRecord() {
		grant := &pb.Grant{Role: said.GetGrant().GetRole(), Name: commit.Clip(said.GetGrant().GetName(), 255)}
		l.Issuance = &pb.Issuance{IssuerId: said.GetIssuerId(), Serial: serial, Grant: grant, NotAfter: timestamppb.New(issuer.NotAfter)}
		// No frontend's word can put a member's certificate on record, unless as revoked.
		isHost := grant.GetRole() == pb.Role_ROLE_AGENT
		if !isHost && grant.GetRole() != pb.Role_ROLE_FRONTEND && said.GetRevocation() == nil ||
			grant.GetName() == "" && grant.GetRole() != pb.Role_ROLE_AUTHORITY || display.Text(grant.GetName()) != grant.GetName() {
			return nil
		}
		if cert, err := x509.ParseCertificate(reported.GetCertificate()); err == nil {
			if !isHost || !certifiesHost(cert, issuer, l.GetIssuance()) {
				return nil
			}
			l.Issuance, l.Certificate = state.NewIssuance(cert, issuer, grant), cert.Raw
			l.Issuance.ForFrontend, l.Issuance.Rule, l.Issuance.GrantedUntil = said.GetForFrontend(), commit.Clip(said.GetRule(), 64), said.GetGrantedUntil()
			l.Issuance.Terms = vetTerms(said.GetTerms(), cert.NotAfter.Sub(cert.NotBefore))
			if said.GetRevocation() != nil {
				l.Issuance.KeyIdentity = state.KeyIdentity(cert.PublicKey) // The restored log does not have the certificate.
			}
		}
	}
	if said.GetRevocation() != nil {
		l.Issuance.Revocation = lostRevocation(v, said.GetRevocation().GetTime().AsTime(), said.GetRevocation().GetReason())
	}
	return l
}

// vetTerms keeps what a rule or a token had set for a host, or its next renewal would
// get the authority's whole lifetime. It grants no longer than the host's certificate shows.
func vetTerms(said *pb.Terms, lifetime time.Duration) *pb.Terms {
	if said == nil {
		return nil
	}
	terms := &pb.Terms{PolicyRule: commit.Clip(said.GetPolicyRule(), 255)}
	if ttl := min(said.GetCertTtl().AsDuration(), lifetime); ttl > 0 {
		terms.CertTtl = durationpb.New(ttl)
	}
	if silence := said.GetRetireAfter().AsDuration(); silence > 0 {
		terms.RetireAfter = durationpb.New(silence)
	}
	return terms
}

func certifiesHost(cert, issuer *x509.Certificate, said *pb.Issuance) bool {
	name := cert.Subject.CommonName
	return name == said.GetGrant().GetName() && ca.CheckName(name) == nil && slices.Equal(cert.SerialNumber.Bytes(), said.GetSerial()) && !cert.IsCA &&
		(len(cert.ExtKeyUsage) == 0 || slices.Contains(cert.ExtKeyUsage, x509.ExtKeyUsageClientAuth)) &&
		ca.SignedBy(cert, issuer)
}

const (
	provedByCRL = "a restore lost that it was revoked; a CRL of this CA proves it"
	// reasonRemoveFromCRL is on an entry that takes a revocation back, by RFC 5280.
	reasonRemoveFromCRL = 8
)

var errForeignCRL = errkind.Invalid.Errorf("the CRL was not signed by a CA of this authority")

// reapplyCRL revokes what a CRL from before the restore lists. Only the CA's signature counts, and not who sent it.
func (rec *Recovery) reapplyCRL(ctx context.Context, c commit.Caller, der []byte) error {
	trust := rec.db.Trust()
	crl, err := ca.ParseCRL(der)
	if err != nil || trust.Chain.IssuerOfCRL(crl) == nil {
		return errForeignCRL
	}
	issuer := trust.Chain.IssuerOfCRL(crl)
	id := ca.IssuerID(issuer)
	if !trust.IssuesLeaves(id) {
		return nil
	}
	// The list may revoke the very frontend that sent it, and the rest of it holds all the same.
	ctx, c.Peer = context.WithoutCancel(ctx), state.Peer{}
	for page := range slices.Chunk(crl.RevokedCertificateEntries, rpc.MaxTargets) {
		if _, err := rec.commit.Change(ctx, c, func(tx *state.Tx) error {
			for _, entry := range page {
				// To list a CA that the restore brought back would stop the whole fleet. A finding tells of it.
				isCA := slices.ContainsFunc(trust.Chain.Certificates(), func(cert *x509.Certificate) bool {
					return cert != issuer && cert.SerialNumber.Cmp(entry.SerialNumber) == 0 && ca.IssuedBy(cert, issuer)
				})
				lost := &pb.Issuance{IssuerId: id, Serial: entry.SerialNumber.Bytes(), Revocation: lostRevocation(&tx.View, entry.RevocationTime, int32(entry.ReasonCode&0xff))}
				if !isCA && entry.ReasonCode != reasonRemoveFromCRL && !tx.Resolved(&pb.Loss{Issuance: lost}, tx.Earliest()) {
					rec.revokeAgain(tx, lost, provedByCRL)
				}
			}
			return nil
		}); err != nil {
			return err
		}
	}
	return rec.signer.RefreshCRLs(ctx)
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
func (rec *Recovery) revokeAgain(tx *state.Tx, lost *pb.Issuance, detail string) {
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
		logReapplied(tx, i, detail)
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
	for _, gain := range slices.Concat(rec.withdrawTokens(tx, i), ownGains(tx, role, name)) {
		gain.Revocation = i.GetRevocation()
		rec.revokeAgain(tx, gain, "it was obtained with the certificate "+state.FormatSerial(i.GetSerial())+", whose revocation a restore had lost")
	}
}

func logReapplied(tx *state.Tx, i *pb.Issuance, detail string) {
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
	if live = slices.DeleteFunc(live, func(i *pb.Issuance) bool { return ca.SignedAt(i.GetNotBefore().AsTime()).Before(began) }); len(live) == 0 {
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
func (rec *Recovery) withdrawTokens(tx *state.Tx, admin *pb.Issuance) (gains []*pb.Issuance) {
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
			rec.revokeToken(tx, t)
		}
		id := token.ID(t.GetPublicKey())
		for _, holder := range tx.Redeemers(id) {
			if cert, err := x509.ParseCertificate(tx.Redemption(id, holder).GetCertificate()); err == nil && rec.signer.StillHolds(&tx.View, cert.Raw) {
				gains = append(gains, rec.db.Trust().IssuanceOf(&tx.View, cert))
			}
		}
	}
	return gains
}
