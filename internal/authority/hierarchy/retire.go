package hierarchy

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

func (h *Hierarchy) retire(ctx context.Context, c commit.Caller, request *pb.RotateCARequest) (bool, error) {
	_, uploads, err := parseSigned(request.GetSigned())
	if err != nil {
		return false, err
	}
	trust, force := h.db.Trust(), request.GetForce()
	r := rotationOf(trust)
	if r.stage == pb.Stage_STAGE_STEADY {
		return false, nil
	}
	if r.stage == pb.Stage_STAGE_PUBLISHED {
		return false, errkind.Conflict.Errorf("%q still signs; run `fleetpki ca rotate activate` first", r.old.Subject.CommonName)
	}
	if err := h.checkAuthorities(ctx, r, force, "no client could verify an authority that has not moved to the new CA"); err != nil {
		return false, err
	}
	dependents, err := state.Read(ctx, h.db, func(v *state.View) []*pb.Dependents { return h.dependents(v, c, r) })
	if err != nil {
		return false, err
	}
	if len(dependents) > 0 && !force {
		return false, errkind.Conflict.Errorf("certificates still depend on %q (%s); renew or revoke them, or pass --force to cut them off", r.old.Subject.CommonName, listDependents(dependents))
	}
	if err := h.checkFrontends(ctx, trust, force, "a compiler that has not reloaded may still show a certificate of the old CA"); err != nil {
		return false, err
	}
	if !slices.Contains(trust.Chain.Path(r.new), r.old) {
		if request.GetNoRevoke() {
			return h.dropIssuer(ctx, c, r.old, r.new, "retired, without revoking it,", uploads)
		}
		if err := h.checkRevoked(ctx, trust, uploads); err != nil {
			return false, err
		}
		return h.dropIssuer(ctx, c, r.old, r.new, "retired", uploads)
	}
	// A root stays trusted, and its CRL will follow no later revocation.
	if err := h.revokeAllUnder(ctx, c, r.old); err != nil {
		return false, err
	}
	last, err := h.signer.SignCRL(ctx, r.old)
	if err != nil {
		return false, err
	}
	return h.dropIssuer(ctx, c, r.old, r.new, "retired", nil, last)
}

const maxDependentNames = 10_000

var holderRoles = []pb.Role{pb.Role_ROLE_AUTHORITY, pb.Role_ROLE_FRONTEND, pb.Role_ROLE_ADMIN, pb.Role_ROLE_AGENT}

// dependents returns those that c may see of the holders that the old issuer's end would cut off.
func (h *Hierarchy) dependents(v *state.View, c commit.Caller, r rotation) []*pb.Dependents {
	oldID, newID := ca.IssuerID(r.old), ca.IssuerID(r.new)
	var all []*pb.Dependents
	for _, role := range holderRoles {
		if c.Limited() && role != pb.Role_ROLE_AGENT {
			continue
		}
		d := &pb.Dependents{Role: role}
		for name := range v.HoldersUnder(role, oldID) {
			if !c.Covers(name) || !dependsOn(v.LiveCertificates(role, name, h.clock.Now()), oldID, newID) {
				continue
			}
			if d.Count++; d.GetCount() <= maxDependentNames {
				d.Names = append(d.Names, name)
			}
		}
		if d.GetCount() > 0 {
			all = append(all, d)
		}
	}
	return all
}

// dependsOn reports whether a holder calls, or answers, with the old issuer's certificates alone.
func dependsOn(live []*pb.Issuance, oldID, newID string) bool {
	has := func(id string, listener bool) bool {
		return slices.ContainsFunc(live, func(i *pb.Issuance) bool { return i.GetIssuerId() == id && i.GetListener() == listener })
	}
	return has(oldID, false) && !has(newID, false) || has(oldID, true) && !has(newID, true)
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

func (h *Hierarchy) revokeAllUnder(ctx context.Context, c commit.Caller, issuer *x509.Certificate) error {
	id := ca.IssuerID(issuer)
	for _, role := range holderRoles {
		names, err := state.Read(ctx, h.db, func(v *state.View) []string { return slices.Collect(v.HoldersUnder(role, id)) })
		if err != nil {
			return err
		}
		for batch := range slices.Chunk(names, rpc.MaxTargets) {
			// As itself, since the caller's own certificate may be among them.
			if _, err := h.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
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

// ToRevoke returns the certificates, in DER, that must be on the CRL of the CA
// above them before the old issuer can be retired.
func (h *Hierarchy) ToRevoke(ctx context.Context, c commit.Caller) ([][]byte, error) {
	if err := c.RequireFullAdmin(); err != nil {
		return nil, err
	}
	_, certs, err := h.unrevoked(ctx, h.db.Trust(), nil)
	return rawCertificates(certs), err
}

// checkRevoked refuses to retire an issuer that clients would still reach from the root.
func (h *Hierarchy) checkRevoked(ctx context.Context, trust *state.Trust, uploads []*x509.RevocationList) error {
	parent, certs, err := h.unrevoked(ctx, trust, uploads)
	if err != nil || len(certs) == 0 {
		return err
	}
	return errkind.Conflict.Errorf("the CRL of %q must revoke %q (serial %s), or whoever has the old key could still issue under it; "+
		"pass that CA's key with --root-key, or its new CRL with --crl, or retire without revoking by --no-revoke",
		parent.Subject.CommonName, certs[0].Subject.CommonName, ca.ListSerials(certs))
}

// unrevoked finds the highest CA that leaves the bundle with the old issuer, and
// returns its parent and those of its certificates that the parent's newest CRL
// lacks. There are none for a root, which stays.
func (h *Hierarchy) unrevoked(ctx context.Context, trust *state.Trust, uploads []*x509.RevocationList) (parent *x509.Certificate, certs []*x509.Certificate, err error) {
	r := rotationOf(trust)
	if r.stage != pb.Stage_STAGE_ACTIVATED {
		return nil, nil, nil
	}
	path := trust.Chain.Path(r.old)
	stays := slices.IndexFunc(path, func(cert *x509.Certificate) bool { return slices.Contains(trust.Chain.Path(r.new), cert) })
	if stays < 1 {
		return nil, nil, nil
	}
	parent = path[stays]
	// A List of the Trust has no entries.
	newest, err := ca.ParseCRL(trust.Lists[ca.IssuerID(parent)].Raw)
	if err != nil {
		return nil, nil, err
	}
	for _, crl := range uploads {
		if trust.Chain.IssuerOfCRL(crl) == parent && ca.CompareCRLs(crl, newest) > 0 {
			newest = crl
		}
	}
	certs, err = h.certificatesOf(ctx, path[stays-1])
	return parent, slices.DeleteFunc(certs, func(cert *x509.Certificate) bool {
		return !ca.IssuedBy(cert, parent) || h.clock.Now().After(cert.NotAfter) || ca.Lists(newest, cert)
	}), err
}

// certificatesOf returns every certificate that the bundle has ever held for a CA's key.
// Each `ca extend` made another, with a serial of its own, and only the log remembers them.
func (h *Hierarchy) certificatesOf(ctx context.Context, current *x509.Certificate) ([]*x509.Certificate, error) {
	certs := []*x509.Certificate{current}
	_, err := h.feed.EachChange(ctx, 0, func(revision uint64, change *pb.Change) error {
		for _, record := range change.GetRecords() {
			if record.GetChain() == nil {
				continue
			}
			held, err := ca.ParseCertificates(record.GetChain().GetBundle())
			if err != nil {
				return fmt.Errorf("%w: log entry %d: %w", state.ErrDamaged, revision, err)
			}
			for _, cert := range held {
				if ca.IssuerID(cert) == ca.IssuerID(current) && !slices.ContainsFunc(certs, cert.Equal) {
					certs = append(certs, cert)
				}
			}
		}
		return nil
	})
	return certs, err
}
