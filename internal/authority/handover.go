package authority

import (
	"context"
	"crypto/x509"
	"errors"
	"slices"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// These bound what a frontend can make the authority keep in memory, and in its store.
const (
	maxHandedCRL  = 128 << 20
	maxOpenLosses = 1_000_000
)

var (
	handOverCheck  = finding.Check{Code: finding.HandOver, Level: finding.Fault, Hold: finding.Blocks, Fix: "upgrade fleetpki on that machine, and leave its --dir as it is"}
	errOldHoldover = errors.New("it remembers decisions that the restore lost, and its release cannot hand them over")
)

// HandOver takes what a frontend remembers of the history that a restore lost. The revocations
// on a CRL of this CA are proved, and take effect. The rest is the frontend's word, and waits for an admin.
func (a *Authority) HandOver(ctx context.Context, c Caller, parts rpc.Stream[*pb.HandOverRequest]) error {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return err
	}
	frontend := c.Grant.GetName()
	if _, busy := a.restored.handingOver.LoadOrStore(frontend, true); busy {
		return errkind.Unavailable.Errorf("%s is handing over already; try again shortly", frontend)
	}
	defer a.restored.handingOver.Delete(frontend)
	first, err := parts.Recv()
	if err != nil || a.restored.epoch == nil || first.GetEpochId() != a.restored.epoch.GetId() {
		return errkind.Conflict.Errorf("a hand-over starts with the id of the authority's latest restore")
	}
	var crl []byte
	err = rpc.EachPage(parts, func(part *pb.HandOverRequest) (err error) {
		if crl = append(crl, part.GetCrlPart()...); len(crl) > maxHandedCRL || len(part.GetLosses()) > rpc.MaxTargets {
			return errkind.Invalid.Errorf("a hand-over takes CRLs of up to %d bytes, and %d losses at a time", maxHandedCRL, rpc.MaxTargets)
		}
		if part.GetCrlComplete() {
			crl, err = nil, a.takeUpCRL(ctx, c, crl)
		}
		if first.GetCrlsOnly() && errors.Is(err, errForeignCRL) {
			return nil
		}
		if err == nil && len(part.GetLosses()) > 0 {
			_, err = a.commit.Change(ctx, c, func(tx *state.Tx) error { return a.storeLosses(tx, frontend, part.GetLosses()) })
		}
		return err
	})
	if err == nil && !first.GetCrlsOnly() {
		_, err = a.commit.Change(ctx, c, func(tx *state.Tx) error {
			tx.PutHandedOver(frontend)
			return nil
		})
	}
	return errors.Join(err, a.signer.RefreshCRLs(ctx))
}

func (a *Authority) storeLosses(tx *state.Tx, frontend string, reported []*pb.Loss) error {
	// An honest frontend says all that it knows at once. One that is stolen later must neither
	// shut minions out, nor leave keys, certificates or frontends of its own making for an admin to take up.
	first := !tx.HandedOver(frontend)
	for _, said := range reported {
		loss := a.vetLoss(&tx.View, said)
		if loss == nil || !first && !state.IsRevocation(loss) {
			continue
		}
		l := tx.OpenLoss(loss)
		if l == nil || !tx.StillOpen(l, tx.Earliest()) {
			l = &pb.OpenLoss{Loss: loss}
		}
		switch role, withdrawn := loss.GetIssuance().GetGrant().GetRole(), withdrawnSince(&tx.View, loss); {
		case l.GetHeldSince() == nil && tx.Resolved(loss, tx.Earliest()):
			nameTakenUp(tx, loss)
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

// nameTakenUp says whose a serial was that only a CRL has told of. The word of a
// frontend will do for that, as the certificate stays revoked whoever had it.
func nameTakenUp(tx *state.Tx, loss *pb.Loss) {
	said := loss.GetIssuance()
	known := tx.Issuance(said.GetIssuerId(), said.GetSerial())
	if known.GetRevocation() == nil || known.GetGrant() != nil || said.GetGrant().GetRole() == pb.Role_ROLE_FRONTEND {
		return
	}
	known.Grant, known.NotAfter = said.GetGrant(), said.GetNotAfter()
	tx.PutIssuance(known)
	logTakenUp(tx, known, provedByCRL)
}

// vetLoss takes from a frontend no more than the store and the signatures leave open. It returns nil for what is unsound.
func (a *Authority) vetLoss(v *state.View, reported *pb.Loss) *pb.Loss {
	if reported.GetIssuance() == nil {
		key, err := keystore.ParseKey([]byte(reported.GetKey().GetText()))
		if err != nil || keystore.CheckID(reported.GetMinionId()) != nil {
			return nil
		}
		return &pb.Loss{MinionId: reported.GetMinionId(), OnRecord: reported.GetOnRecord(), Key: &pb.SaltKey{Identity: key.Identity, Text: key.Text, State: reported.GetKey().GetState()}}
	}
	said := reported.GetIssuance()
	issuer, serial := a.Trust().Chain.Find(said.GetIssuerId()), said.GetSerial()
	if issuer == nil || len(serial) > maxSerialSize || !v.Knows(reported) && (len(serial) == 0 || serial[0] == 0) {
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
			l.Issuance.ForFrontend = said.GetForFrontend()
		}
	}
	if said.GetRevocation() != nil {
		l.Issuance.Revocation = lostRevocation(v, said.GetRevocation().GetTime().AsTime(), said.GetRevocation().GetReason())
	}
	return l
}

func certifiesHost(cert, issuer *x509.Certificate, said *pb.Issuance) bool {
	name := cert.Subject.CommonName
	return name == said.GetGrant().GetName() && ca.CheckName(name) == nil && slices.Equal(cert.SerialNumber.Bytes(), said.GetSerial()) && !cert.IsCA &&
		(len(cert.ExtKeyUsage) == 0 || slices.Contains(cert.ExtKeyUsage, x509.ExtKeyUsageClientAuth)) &&
		ca.SignedBy(cert, issuer)
}
