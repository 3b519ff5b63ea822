package authority

import (
	"context"
	"crypto/x509"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/display"
	"github.com/fleetpki/fleetpki/internal/paging"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// loss is what frontends report that a restore lost. It changes nothing until an admin settles it.
type loss struct {
	*pb.Loss
	view *pb.ReportedLoss
}

// Losses lists what is yet to be settled.
func (a *Authority) Losses(ctx context.Context, c Caller) (*pb.ListLossesResponse, error) {
	if err := c.requireFullAdmin(); err != nil {
		return nil, err
	}
	return state.Read(ctx, a.db, func(v *state.View) *pb.ListLossesResponse {
		losses, more := a.losses(v, a.frontendStatuses(v))
		reply := &pb.ListLossesResponse{More: more}
		for _, l := range losses {
			reply.Losses = append(reply.Losses, l.view)
		}
		return reply
	})
}

// losses merges the reports, and counts at least how many are left out.
func (a *Authority) losses(v *state.View, frontends []*pb.FrontendStatus) (losses []loss, more uint64) {
	if v.Epoch() == nil {
		return nil, 0
	}
	byID := map[string]loss{}
	for _, frontend := range frontends {
		more = max(more, frontend.GetReport().GetMoreLosses())
		for _, reported := range frontend.GetReport().GetLosses() {
			l, sound := a.vetLoss(v, reported)
			if !sound || v.Settled(l.Loss, a.now()) {
				continue
			}
			id := state.LossID(l.Loss)
			if _, known := byID[id]; !known {
				l.view.Id, l.view.State, byID[id] = id, state.LossState(l.Loss), l
			}
			if view := byID[id].view; !slices.Contains(view.GetFrontends(), frontend.GetName()) {
				view.Frontends = append(view.Frontends, frontend.GetName())
			}
		}
	}
	for _, id := range slices.Sorted(maps.Keys(byID)) {
		if len(losses) == paging.MaxTargets {
			return losses, more + 1
		}
		losses = append(losses, byID[id])
	}
	return losses, more
}

// vetLoss takes from a frontend no more than the store and the signatures leave open.
func (a *Authority) vetLoss(v *state.View, reported *pb.Loss) (_ loss, sound bool) {
	if reported.GetIssuance() == nil {
		key, err := keystore.ParseKey([]byte(reported.GetKey().GetText()))
		id := reported.GetMinionId()
		return loss{
			&pb.Loss{MinionId: id, OnRecord: reported.GetOnRecord(), Key: &pb.SaltKey{Identity: key.Identity, Text: key.Text, State: reported.GetKey().GetState()}},
			&pb.ReportedLoss{Kind: pb.Kind_KIND_SALT, Name: id, Fingerprint: keystore.Fingerprint(key.Text)},
		}, err == nil && keystore.CheckID(id) == nil
	}
	said := reported.GetIssuance()
	issuer, serial := a.Trust().Chain.Find(said.GetIssuerId()), said.GetSerial()
	if issuer == nil || !v.Knows(reported) && (len(serial) == 0 || len(serial) > maxSerialSize || serial[0] == 0) {
		return loss{}, false
	}
	l := &pb.Loss{Issuance: v.Issuance(said.GetIssuerId(), serial)}
	if l.OnRecord = l.GetIssuance() != nil; !l.GetOnRecord() {
		grant := &pb.Grant{Role: said.GetGrant().GetRole(), Name: clip(said.GetGrant().GetName(), 255)}
		l.Issuance = &pb.Issuance{IssuerId: said.GetIssuerId(), Serial: serial, Grant: grant, NotAfter: timestamppb.New(issuer.NotAfter)}
		isHost := grant.GetRole() == pb.Role_ROLE_AGENT
		if !isHost && said.GetRevocation() == nil || display.Text(grant.GetName()) != grant.GetName() {
			return loss{}, false
		}
		if cert, err := x509.ParseCertificate(reported.GetCertificate()); err == nil {
			if !isHost || !certifiesHost(cert, issuer, l.GetIssuance()) {
				return loss{}, false
			}
			l.Issuance, l.Certificate = state.NewIssuance(cert, issuer, grant), cert.Raw
			l.Issuance.ForFrontend = said.GetForFrontend()
		}
	}
	if said.GetRevocation() != nil {
		l.Issuance.Revocation = &pb.Revocation{}
		if _, known := revocationReasons[said.GetRevocation().GetReason()]; known {
			l.Issuance.Revocation.Reason = said.GetRevocation().GetReason()
		}
	}
	grant := l.GetIssuance().GetGrant()
	return loss{l, &pb.ReportedLoss{Kind: kindOfRole[grant.GetRole()], Name: grant.GetName(), Serial: formatSerial(serial)}}, true
}

func certifiesHost(cert, issuer *x509.Certificate, said *pb.Issuance) bool {
	name := cert.Subject.CommonName
	return name == said.GetGrant().GetName() && ca.CheckName(name) == nil && slices.Equal(cert.SerialNumber.Bytes(), said.GetSerial()) && !cert.IsCA &&
		(len(cert.ExtKeyUsage) == 0 || slices.Contains(cert.ExtKeyUsage, x509.ExtKeyUsageClientAuth)) &&
		issuer.CheckSignature(cert.SignatureAlgorithm, cert.RawTBSCertificate, cert.Signature) == nil
}

// lossWarnings words the losses that the caller may see, and takes their bulk out of the frontends' reports.
func (a *Authority) lossWarnings(v *state.View, c Caller, frontends []*pb.FrontendStatus) (warnings []*pb.Warning) {
	losses, more := a.losses(v, frontends)
	for _, l := range losses {
		if c.mayReach(l.view.GetKind(), l.view.GetName()) == nil {
			warnings = append(warnings, l.warning(v.Epoch().GetBegan().AsTime()))
		}
	}
	if more > 0 {
		warnings = append(warnings, &pb.Warning{
			Kind:  pb.WarningKind_WARNING_KIND_LOSS,
			Cause: fmt.Sprintf("the restore lost at least %d more decisions", more),
			Fix:   "they are listed as these are settled, which `fleetpki settle --redo --all` does for all",
		})
	}
	for _, frontend := range frontends {
		if frontend.GetReport() != nil {
			frontend.Report.Losses = nil
		}
	}
	return warnings
}

func (l loss) warning(restored time.Time) *pb.Warning {
	subject := fmt.Sprintf("the %s certificate %s of %s", display.Word(l.view.GetKind()), l.view.GetSerial(), display.Name(l.view.GetName()))
	if l.GetIssuance() == nil {
		subject = fmt.Sprintf("the Salt key %s of %s", l.view.GetFingerprint(), display.Name(l.view.GetName()))
	}
	what, effect, redo := "revocation", "only frontends refuse it", "revoke it again"
	if !state.IsRevocation(l.Loss) {
		what, effect, redo = "record", "it works but cannot be renewed or revoked", "put it on record"
		if l.GetIssuance() == nil {
			what, effect, redo = "acceptance", "that minion is shut out", "accept it again"
		}
	}
	return &pb.Warning{
		Kind:  pb.WarningKind_WARNING_KIND_LOSS,
		Cause: fmt.Sprintf("the restore of %s lost the %s of %s (says %s), so %s", restored.Format(time.DateOnly), what, subject, display.Names(l.view.GetFrontends()), effect),
		Fix:   fmt.Sprintf("%s with `%s`, or settle it with --let-stand", redo, display.Shell("fleetpki", "settle", "--redo", "--", l.view.GetName())),
	}
}
