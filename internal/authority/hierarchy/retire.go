package hierarchy

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

func (h *Hierarchy) retire(ctx context.Context, c commit.Caller, request *pb.RotateCARequest, n *census) (bool, error) {
	switch r := rotationOf(h.db.Trust()); r.stage {
	case pb.Stage_STAGE_PUBLISHED:
		return false, errkind.Conflict.Errorf("%q still signs; run `fleetpki ca rotate activate` first", r.old.Subject.CommonName)
	case pb.Stage_STAGE_ACTIVATED:
		return h.endIssuer(ctx, c, request, n, "retired")
	default:
		return false, nil
	}
}

// abandon takes the new CA out. One that has signed has holders and fits pins, so it must leave as a retired one does.
func (h *Hierarchy) abandon(ctx context.Context, c commit.Caller, request *pb.RotateCARequest, n *census) (bool, error) {
	trust := h.db.Trust()
	r := rotationOf(trust)
	if r.stage != pb.Stage_STAGE_PUBLISHED {
		return false, checkSteady(trust)
	}
	if len(trust.EarlyHosts) > 0 && !request.GetForce() {
		return false, errkind.Conflict.Errorf("%q signs for the hosts that move first; run `fleetpki ca rotate deactivate`, so that they move back", r.new.Subject.CommonName)
	}
	signed, err := h.newHasSigned(ctx, trust)
	if err != nil {
		return false, err
	}
	if signed {
		return h.endIssuer(ctx, c, request, n, "abandoned")
	}
	return h.dropIssuer(ctx, c, r.new, r.old, "abandoned", nil)
}

// endIssuer takes out the CA that does not sign, and sees that its key is of no use under the root.
func (h *Hierarchy) endIssuer(ctx context.Context, c commit.Caller, request *pb.RotateCARequest, n *census, verb string) (bool, error) {
	_, uploads, err := parseSigned(request.GetSigned())
	if err != nil {
		return false, err
	}
	trust := h.db.Trust()
	stays, gone := trust.Issuers[0], trust.Issuers[1]
	if !request.GetForce() {
		if err := h.checkMoved(ctx, trust, n, request.GetAllowUnknown()); err != nil {
			return false, err
		}
	}
	// A single root is either the CA that leaves or the one above that, and its CRL is signed here.
	var root *x509.Certificate
	switch {
	case slices.Contains(trust.Chain.Path(stays), gone):
		// It stays trusted, and its CRL will follow no later revocation.
		root, err = gone, h.revokeAllUnder(ctx, c, gone)
	case request.GetNoRevoke():
		return h.dropIssuer(ctx, c, gone, stays, verb+", without revoking it,", uploads)
	case trust.Chain.IssuerOf(gone) == stays:
		root, err = stays, h.revokeOwnIntermediate(ctx, c, gone, stays)
	default:
		if err := cmp.Or(checkNumbers(uploads, trust), h.checkRevoked(ctx, trust, uploads)); err != nil {
			return false, err
		}
		return h.dropIssuer(ctx, c, gone, stays, verb, uploads)
	}
	if err != nil {
		return false, err
	}
	sign := h.signer.SignCRL
	if root == gone {
		sign = h.signer.SignLastCRL
	}
	crl, err := sign(ctx, root)
	if err != nil {
		return false, err
	}
	return h.dropIssuer(ctx, c, gone, stays, verb, nil, crl)
}

// checkMoved refuses to end the CA that does not sign while anybody may still depend on it.
func (h *Hierarchy) checkMoved(ctx context.Context, trust *state.Trust, n *census, allowUnknown bool) error {
	stays, gone, dependents := trust.Issuers[0], trust.Issuers[1], n.onNew
	if gone == rotationOf(trust).old {
		dependents = n.onOld
	}
	if err := h.checkAuthorities(ctx, stays, true, "no client could verify an authority that has not moved to the CA that signs"); err != nil {
		return err
	}
	if len(dependents) > 0 {
		return errkind.Conflict.Errorf("certificates still depend on %q (%s); let them move (a host does with `fleetpki renew puppet`), revoke them, or pass --force to cut them off", gone.Subject.CommonName, listDependents(dependents))
	}
	if n.unconfirmed.GetCount() > 0 && !allowUnknown {
		return errkind.Conflict.Errorf("some hosts were renewed, but nobody knows whether that reached them, so they may still depend on %q (%s); "+
			"run `fleetpki renew puppet` on them, or look at the issuer of their certificates there and pass --allow-unknown", gone.Subject.CommonName, someOf(n.unconfirmed))
	}
	return h.checkFrontends(ctx, trust, "a compiler that has not reloaded may still show a certificate of the CA that leaves")
}

// revokeOwnIntermediate puts each certificate that a CA has had on record as revoked by the root that signs here.
func (h *Hierarchy) revokeOwnIntermediate(ctx context.Context, c commit.Caller, issuer, root *x509.Certificate) error {
	certs, err := h.certificatesOf(ctx, issuer)
	if err != nil {
		return err
	}
	_, err = h.commit.Change(ctx, c, func(tx *state.Tx) error {
		for _, cert := range certs {
			if tx.Issuance(ca.IssuerID(root), cert.SerialNumber.Bytes()) == nil {
				tx.Revoke(state.NewIssuance(cert, root, &pb.Grant{}), state.ReasonCessationOfOperation)
			}
		}
		return nil
	})
	return err
}

// dropIssuer takes gone out of the bundle, with the CAs that were there for it alone.
func (h *Hierarchy) dropIssuer(ctx context.Context, c commit.Caller, gone, stays *x509.Certificate, verb string, uploads []*x509.RevocationList, own ...*pb.CRL) (bool, error) {
	held := h.db.Trust().Chain
	among := func(path []*x509.Certificate, cert *x509.Certificate) bool {
		return slices.ContainsFunc(path, func(link *x509.Certificate) bool { return ca.IssuerID(link) == ca.IssuerID(cert) })
	}
	chain, err := chainOf(slices.DeleteFunc(slices.Clone(held.Certificates()), func(cert *x509.Certificate) bool {
		return among(held.Path(gone), cert) && !among(held.Path(stays), cert)
	}))
	if err != nil {
		return false, err
	}
	return h.installChain(ctx, c, chainChange{
		chain: chain, issuers: []*x509.Certificate{stays}, uploads: uploads, own: own,
		action: pb.Action_ACTION_CA_ROTATED, detail: fmt.Sprintf("%s the CA %q", verb, gone.Subject.CommonName),
	})
}

// ToRevoke returns the certificates, in DER, that must be on the CRL of the CA
// above them before the issuer that does not sign can leave.
func (h *Hierarchy) ToRevoke(ctx context.Context, c commit.Caller) ([][]byte, error) {
	if err := c.RequireFullAdmin(); err != nil {
		return nil, err
	}
	_, certs, err := h.unrevoked(ctx, h.db.Trust(), nil)
	return rawCertificates(certs), err
}

// checkRevoked refuses to end an issuer that clients would still reach from the root.
func (h *Hierarchy) checkRevoked(ctx context.Context, trust *state.Trust, uploads []*x509.RevocationList) error {
	parent, certs, err := h.unrevoked(ctx, trust, uploads)
	if err != nil || len(certs) == 0 {
		return err
	}
	return errkind.Conflict.Errorf("the CRL of %q must revoke %q (serial %s), or whoever has its key could still issue under it; "+
		"pass that CA's key with --root-key, or its new CRL with --crl, or go on without revoking by --no-revoke",
		parent.Subject.CommonName, certs[0].Subject.CommonName, ca.ListSerials(certs))
}

// unrevoked finds the highest CA that leaves the bundle with the issuer that does not sign, and
// returns its parent and those of its certificates that the parent's newest CRL
// lacks. There are none for a root, which stays, for a CA that has never signed,
// or if the parent's CRL is signed here.
func (h *Hierarchy) unrevoked(ctx context.Context, trust *state.Trust, uploads []*x509.RevocationList) (parent *x509.Certificate, certs []*x509.Certificate, err error) {
	if len(trust.Issuers) == 1 {
		return nil, nil, nil
	}
	if rotationOf(trust).stage == pb.Stage_STAGE_PUBLISHED {
		if signed, err := h.newHasSigned(ctx, trust); !signed {
			return nil, nil, err
		}
	}
	path := trust.Chain.Path(trust.Issuers[1])
	stays := slices.IndexFunc(path, func(cert *x509.Certificate) bool { return slices.Contains(trust.Chain.Path(trust.Issuers[0]), cert) })
	if stays < 1 || path[stays] == trust.Issuers[0] {
		return nil, nil, nil
	}
	parent = path[stays]
	// A List of the Trust has no entries.
	newest, err := ca.ParseCRL(trust.Lists[ca.IssuerID(parent)].Raw())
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
// Each `ca extend` made another, with a serial of its own.
func (h *Hierarchy) certificatesOf(ctx context.Context, current *x509.Certificate) ([]*x509.Certificate, error) {
	certs, err := h.everHeld(ctx)
	return slices.DeleteFunc(certs, func(cert *x509.Certificate) bool { return ca.IssuerID(cert) != ca.IssuerID(current) }), err
}

// everHeld returns the certificates of the bundle, and then those that have left it. Only the log remembers them all.
func (h *Hierarchy) everHeld(ctx context.Context) ([]*x509.Certificate, error) {
	certs := slices.Clone(h.db.Trust().Chain.Certificates())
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
				if !slices.ContainsFunc(certs, cert.Equal) {
					certs = append(certs, cert)
				}
			}
		}
		return nil
	})
	return certs, err
}
