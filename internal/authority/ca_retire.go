package authority

import (
	"bytes"
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
)

const namesInRefusal = 10

func (a *Authority) retire(ctx context.Context, c Caller, request *pb.RotateCARequest) (bool, error) {
	_, uploads, err := parseSigned(request.GetSigned())
	if err != nil {
		return false, err
	}
	trust, force := a.Trust(), request.GetForce()
	r := rotationOf(trust)
	if r.stage == pb.Stage_STAGE_STEADY {
		return false, nil
	}
	if r.stage == pb.Stage_STAGE_PUBLISHED {
		return false, errkind.Conflict.Errorf("%q still signs; run `fleetpki ca rotate activate` first", r.old.Subject.CommonName)
	}
	if err := a.checkAuthorities(ctx, r, force, "no client could verify an authority that has not moved to the new CA"); err != nil {
		return false, err
	}
	dependents, err := state.Read(ctx, a.db, func(v *state.View) []*pb.Dependents { return a.dependents(v, c, r) })
	if err != nil {
		return false, err
	}
	if len(dependents) > 0 && !force {
		return false, errkind.Conflict.Errorf("certificates still hang on %q (%s); renew or revoke them, or pass --force to cut them off", r.old.Subject.CommonName, listDependents(dependents))
	}
	if err := a.checkFrontends(ctx, trust, force, "a compiler that has not reloaded may still show a certificate of the old CA"); err != nil {
		return false, err
	}
	if !slices.Contains(trust.Chain.Path(r.new), r.old) {
		if request.GetNoRevoke() {
			return a.dropIssuer(ctx, c, r.old, r.new, "retired, without revoking it,", uploads)
		}
		if err := a.checkRevoked(ctx, trust, uploads); err != nil {
			return false, err
		}
		return a.dropIssuer(ctx, c, r.old, r.new, "retired", uploads)
	}
	// A root stays trusted, and its CRL will follow no later revocation.
	if err := a.revokeAllUnder(ctx, c, r.old); err != nil {
		return false, err
	}
	last, err := a.signer.SignCRL(ctx, r.old)
	if err != nil {
		return false, err
	}
	return a.dropIssuer(ctx, c, r.old, r.new, "retired", nil, last)
}

func listDependents(dependents []*pb.Dependents) string {
	var parts []string
	for _, d := range dependents {
		part := fmt.Sprintf("%s: %d", datadir.RoleName(d.GetRole()), d.GetCount())
		if d.GetRole() != pb.Role_ROLE_AUTHORITY {
			part += ", " + strings.Join(d.GetNames()[:min(len(d.GetNames()), namesInRefusal)], " ")
		}
		if d.GetCount() > namesInRefusal {
			part += " ..."
		}
		parts = append(parts, part)
	}
	return strings.Join(parts, "; ")
}

func (a *Authority) revokeAllUnder(ctx context.Context, c Caller, issuer *x509.Certificate) error {
	id := ca.IssuerID(issuer)
	for _, role := range holderRoles {
		names, err := state.Read(ctx, a.db, func(v *state.View) []string { return slices.Collect(v.HoldersUnder(role, id)) })
		if err != nil {
			return err
		}
		for batch := range slices.Chunk(names, rpc.MaxTargets) {
			// As itself, since the caller's own certificate may be among them.
			if _, err := a.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
				for _, name := range batch {
					revokeUnder(tx, id, role, name, c.Grant.GetName())
				}
				return nil
			}); err != nil {
				return err
			}
		}
	}
	return nil
}

func revokeUnder(tx *state.Tx, issuerID string, role pb.Role, name, admin string) {
	old := slices.DeleteFunc(tx.UnrevokedCertificates(role, name), func(i *pb.Issuance) bool { return i.GetIssuerId() != issuerID })
	for _, issuance := range old {
		issuance.Revocation = &pb.Revocation{Time: timestamppb.New(tx.Now()), Reason: state.ReasonSuperseded}
		tx.PutIssuance(issuance)
		tx.Log(&pb.Event{Action: pb.Action_ACTION_REVOKED, Kind: state.KindOfRole[role], Name: name, Serial: state.FormatSerial(issuance.GetSerial()), Detail: admin + " retired its issuer"})
	}
	if role != pb.Role_ROLE_AGENT || len(tx.LiveCertificates(role, name, tx.Earliest())) > 0 {
		return
	}
	host := tx.Host(name)
	cert, err := x509.ParseCertificate(host.GetCertificate())
	if err == nil && !host.GetRevoked() && slices.ContainsFunc(old, func(i *pb.Issuance) bool { return bytes.Equal(i.GetSerial(), cert.SerialNumber.Bytes()) }) {
		host.Revoked, host.Since = true, timestamppb.New(tx.Now())
		tx.PutHost(host)
	}
}
