package hierarchy

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Request returns a request in DER, for a new issuer or to extend the one that signs.
func (h *Hierarchy) Request(c commit.Caller, r *pb.RequestCARequest) ([]byte, error) {
	if err := c.RequireFullAdmin(); err != nil {
		return nil, err
	}
	trust := h.db.Trust()
	if r.GetNewKey() {
		if err := checkSteady(trust); err != nil {
			return nil, err
		}
		key, err := h.newIssuerKey(r.GetKeyType(), r.GetInToken())
		if err != nil {
			return nil, err
		}
		if trust.Pin() == ca.KeyHash(trust.Chain.Root()) {
			return ca.IntermediateRequest(signer.NewCAName("issuer"), key)
		}
		id, err := signer.FutureIssuerID(key)
		if err != nil {
			return nil, err
		}
		return ca.IntermediateRequest(peerid.GuestName(id), key)
	}
	if trust.Issuers[0] == trust.Chain.Root() {
		return nil, errkind.Conflict.Errorf("the CA that signs is the root, so nobody else can extend it; leave out --csr")
	}
	issuer, err := h.keys.Issuer(trust.Issuers[0])
	if err != nil {
		return nil, err
	}
	return issuer.ExtensionRequest()
}

// Extend replaces CA certificates by later ones with the same key, subject and constraints.
func (h *Hierarchy) Extend(ctx context.Context, c commit.Caller, r *pb.ExtendCARequest) (changed bool, err error) {
	if err := c.RequireFullAdmin(); err != nil {
		return false, err
	}
	certs, crls, err := parseSigned(r.GetSigned())
	if err != nil {
		return false, err
	}
	h.signer.TrustLock.Lock()
	defer h.signer.TrustLock.Unlock()
	trust := h.db.Trust()
	if r.GetSigned() == nil {
		if certs, err = h.extendWithOwnRoot(trust, r.GetTtl().AsDuration()); err != nil {
			return false, err
		}
	}
	next := chainChange{uploads: crls, action: pb.Action_ACTION_CA_EXTENDED}
	if next.chain, err = withSuccessors(trust.Chain, certs); err != nil {
		return false, err
	}
	if err := h.checkNobodyStranded(ctx, trust.Chain, next.chain); err != nil {
		return false, err
	}
	for i, old := range trust.Issuers {
		issuer := next.chain.Find(ca.IssuerID(old))
		if i == 0 || !issuer.Equal(old) {
			if err := h.checkIssuer(next.chain, issuer); err != nil {
				return false, err
			}
		}
		crl, err := h.signer.SignCRL(ctx, issuer)
		if err != nil {
			return false, err
		}
		next.issuers, next.own = append(next.issuers, issuer), append(next.own, crl)
	}
	next.detail = fmt.Sprintf("extended the chain of %q, which ends on %s", next.issuers[0].Subject.CommonName, next.issuers[0].NotAfter.Format(time.DateOnly))
	return h.installChain(ctx, c, next)
}

// checkNobodyStranded refuses a new certificate for a CA while a CA or a valid host names the serial of the old one.
func (h *Hierarchy) checkNobodyStranded(ctx context.Context, held, next *ca.Chain) error {
	check := func(cert *x509.Certificate) error {
		for _, old := range held.Certificates() {
			replaced := next.Find(ca.IssuerID(old))
			if ca.PointsAt(cert, replaced) || !ca.PointsAt(cert, old) || !ca.IssuedBy(cert, old) {
				continue
			}
			return errkind.Conflict.Errorf("the certificate of %q names the serial of %q, so OpenSSL and Java would refuse it under the new one; "+
				"have that signed by the same CA with the serial %#x, or move to a new CA with `fleetpki ca rotate publish --csr FILE`",
				cert.Subject.CommonName, old.Subject.CommonName, old.SerialNumber)
		}
		return nil
	}
	for _, cert := range next.Certificates() {
		if err := check(cert); err != nil {
			return err
		}
	}
	renumbered := func(old *x509.Certificate) bool {
		replaced := next.Find(ca.IssuerID(old))
		return old.SerialNumber.Cmp(replaced.SerialNumber) != 0 || !ca.SameName(old.RawIssuer, replaced.RawIssuer)
	}
	if !slices.ContainsFunc(held.Certificates(), renumbered) {
		return nil
	}
	signed := state.Range{States: []pb.State{pb.State_STATE_SIGNED}, Limit: holderPage}
	return state.EachPage(ctx, h.db, signed, (*state.View).Hosts, (*pb.Host).GetName, func(hosts []*pb.Host) error {
		for _, host := range hosts {
			if cert, err := x509.ParseCertificate(host.GetCertificate()); err == nil && h.clock.Now().Before(cert.NotAfter) {
				if err := check(cert); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

func (h *Hierarchy) ownRoot(trust *state.Trust) (*ca.Issuer, error) {
	if !holdsRootKey(trust) {
		return nil, errkind.Invalid.Errorf("the authority does not have the root's key; send what that key has signed")
	}
	return h.keys.Issuer(trust.Chain.Root())
}

func (h *Hierarchy) extendWithOwnRoot(trust *state.Trust, ttl time.Duration) ([]*x509.Certificate, error) {
	root, err := h.ownRoot(trust)
	if err != nil {
		return nil, err
	}
	from, length := h.clock.Span(ttl)
	root, others, err := root.Extend(trust.Issuers, from, length)
	if err != nil {
		return nil, err
	}
	return append(others, root.Certificate()), nil
}

// withSuccessors puts each certificate in the place of every one with its key.
func withSuccessors(chain *ca.Chain, successors []*x509.Certificate) (*ca.Chain, error) {
	certs := slices.Clone(chain.Certificates())
	for _, next := range successors {
		sameKey := func(cert *x509.Certificate) bool { return ca.IssuerID(cert) == ca.IssuerID(next) }
		i := slices.IndexFunc(certs, sameKey)
		if i < 0 {
			return nil, errkind.Invalid.Errorf("%q has the key of no CA in this chain; leave it out, or for a new key use `fleetpki ca rotate publish`", next.Subject.CommonName)
		}
		if err := ca.CheckSuccessor(certs[i], next); err != nil {
			return nil, errkind.Invalid.Errorf("the new certificate of %q %w", certs[i].Subject.CommonName, err)
		}
		certs = slices.Insert(slices.DeleteFunc(certs, sameKey), i, next)
	}
	next, err := chainOf(certs)
	if err != nil {
		return nil, err
	}
	// Nothing else shows that a root's new dates come from whoever has its key.
	if root := next.Root(); !root.Equal(chain.Root()) && !ca.SignedBy(root, root) {
		return nil, errkind.Invalid.Errorf("the new certificate of the root %q has no sound signature of its own key, so agents would refuse it; "+
			"copy the file again, or have that key sign it with SHA-256", root.Subject.CommonName)
	}
	return next, nil
}
