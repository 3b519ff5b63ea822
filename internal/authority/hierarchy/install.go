package hierarchy

import (
	"context"
	"crypto/x509"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/ownnames"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// chainChange is the chain as it is to be. Whoever makes and installs one holds
// TrustLock throughout, which keeps other changes of the chain and its CRLs out.
type chainChange struct {
	chain *ca.Chain
	// issuers are as in state.Trust.
	issuers []*x509.Certificate
	// succession is nil unless the change is of who signs. Only then do earlyHosts count.
	succession []*x509.Certificate
	earlyHosts []string
	// uploads are CRLs from outside, and own those that the authority has just signed.
	uploads []*x509.RevocationList
	own     []*pb.CRL
	// action and detail are logged if the chain changes.
	action pb.Action
	detail string
}

func chainRecord(bundle []byte, issuers ...*x509.Certificate) *pb.Chain {
	record := &pb.Chain{Bundle: bundle}
	for _, issuer := range issuers {
		record.IssuerIds = append(record.IssuerIds, ca.IssuerID(issuer))
	}
	return record
}

func chainOf(certs []*x509.Certificate) (*ca.Chain, error) {
	chain, err := ca.ParseChain(ca.EncodeCertificates(certs...))
	return chain, errkind.Invalid.Wrap(err)
}

func parseEach[T any](what string, ders [][]byte, parse func([]byte) (T, error)) ([]T, error) {
	parsed := make([]T, len(ders))
	for i, der := range ders {
		var err error
		if parsed[i], err = parse(der); err != nil {
			return nil, errkind.Invalid.Errorf("%s %d cannot be read: %w", what, i+1, err)
		}
	}
	return parsed, nil
}

func parseSigned(signed *pb.Signed) ([]*x509.Certificate, []*x509.RevocationList, error) {
	certs, err := parseEach("certificate", signed.GetCertificates(), ca.ParseCertificate)
	if err != nil {
		return nil, nil, err
	}
	crls, err := parseEach("CRL", signed.GetCrls(), ca.ParseCRL)
	return certs, crls, err
}

// checkIssuer refuses a CA under which the authority itself could not be reached.
func (h *Hierarchy) checkIssuer(chain *ca.Chain, issuer *x509.Certificate) error {
	trust := h.db.Trust()
	needed := ownnames.Subject(trust.Chain, trust.Issuers[0], h.listener.Names)
	// It may lose the names that nobody asked for, as long as one remains.
	if len(chain.Permitted(issuer, needed.AltNames).DNS) > 0 {
		needed.AltNames = ca.SortAltNames(ownnames.Asked(needed.AltNames.Plain()))
	}
	if err := chain.CheckIssuer(issuer, needed, h.clock.Now()); err != nil {
		return errkind.Invalid.Errorf("clients would refuse what %q issues (%w); have it, and each CA above it, signed so that they are valid now and allow that", issuer.Subject.CommonName, err)
	}
	return nil
}

// installChain commits a chain together with its CRLs, and reports whether anything changed.
func (h *Hierarchy) installChain(ctx context.Context, c commit.Caller, next chainChange) (changed bool, err error) {
	trust := h.db.Trust()
	if err := checkNumbers(next.uploads, trust); err != nil {
		return false, err
	}
	record := chainRecord(trust.Bundle.PEM, next.issuers...)
	dropsIssuer := len(next.issuers) < len(trust.Issuers)
	if record.Succession, record.EarlyHosts = rawCertificates(next.succession), next.earlyHosts; next.succession == nil {
		if record.Succession = rawCertificates(trust.Succession); !dropsIssuer {
			record.EarlyHosts = trust.EarlyHosts
		}
	}
	// Provisioned values of ca_fingerprint depend on the bundle's very bytes.
	if !slices.EqualFunc(next.chain.Certificates(), trust.Chain.Certificates(), (*x509.Certificate).Equal) {
		record.Bundle = ca.EncodeCertificates(next.chain.Certificates()...)
	}
	newest, err := h.newestUploads(ctx, next.chain, record.GetIssuerIds(), withoutServed(next.uploads, trust))
	if err != nil {
		return false, err
	}
	if _, err := h.commit.Change(ctx, c, func(tx *state.Tx) error {
		if err := putAncestorCRLs(tx, next.chain, newest); err != nil {
			return err
		}
		if held := tx.Chain(); !proto.Equal(held, record) {
			tx.PutChain(record)
			tx.Log(&pb.Event{Action: next.action, Detail: commit.Clip(next.detail, 600)})
		}
		if changed = len(tx.Events()) > 0; !changed {
			return nil
		}
		if dropsIssuer {
			tx.PutCutOffPending(true)
		}
		tx.PutCRLs(next.own...)
		tx.KeepCRLsOf(next.chain)
		return checkWhole(tx, next.chain, trust)
	}); err != nil {
		return false, err
	}
	return changed, h.listener.KeepBundle()
}

func checkWhole(tx *state.Tx, chain *ca.Chain, before *state.Trust) error {
	crls := tx.CRLs().GetCrls()
	for _, cert := range chain.Certificates() {
		id := ca.IssuerID(cert)
		if before.Lists[id] == nil && !slices.ContainsFunc(crls, func(crl *pb.CRL) bool { return crl.GetIssuerId() == id }) {
			return errkind.Invalid.Errorf("agents need a CRL of each CA, and that of %q is missing; add it with --crl", cert.Subject.CommonName)
		}
	}
	// The CRL that is held for a CA must also cover a certificate that is new below it.
	for _, stored := range crls {
		if before.IssuesLeaves(stored.GetIssuerId()) {
			continue
		}
		crl, err := ca.ParseCRL(stored.GetDer())
		if err == nil {
			err = chain.CheckScope(crl)
		}
		if err != nil {
			return errkind.Invalid.Errorf("the CRL of %q %w, and add it with --crl", chain.Find(stored.GetIssuerId()).Subject.CommonName, err)
		}
	}
	return nil
}

func rawCertificates(certs []*x509.Certificate) (ders [][]byte) {
	for _, cert := range certs {
		ders = append(ders, cert.Raw)
	}
	return ders
}
