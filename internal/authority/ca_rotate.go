package authority

import (
	"context"
	"crypto"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// RotateCA takes one step towards a new issuer under the same root.
func (a *Authority) RotateCA(ctx context.Context, c Caller, r *pb.RotateCARequest) (changed bool, err error) {
	if err := c.RequireFullAdmin(); err != nil {
		return false, err
	}
	if !r.GetForce() {
		a.awaitAuthorities(ctx, r.GetStep())
	}
	a.signer.TrustLock.Lock()
	defer a.signer.TrustLock.Unlock()
	switch r.GetStep() {
	case pb.Step_STEP_PUBLISH:
		return a.publish(ctx, c, r)
	case pb.Step_STEP_ACTIVATE:
		return a.activate(ctx, c, r.GetForce())
	case pb.Step_STEP_RETIRE:
		return a.retire(ctx, c, r)
	case pb.Step_STEP_ABANDON:
		return a.abandon(ctx, c)
	default:
		return false, errkind.Invalid.Errorf("this authority knows no such step of a rotation; upgrade it")
	}
}

func checkSteady(trust *state.Trust) error {
	switch r := rotationOf(trust); r.stage {
	case pb.Stage_STAGE_PUBLISHED:
		return errkind.Conflict.Errorf("%q is published already; go on with `fleetpki ca rotate activate`, or take it back with `fleetpki ca rotate abandon`", r.new.Subject.CommonName)
	case pb.Stage_STAGE_ACTIVATED:
		return errkind.Conflict.Errorf("%q signs already; finish that rotation with `fleetpki ca rotate retire` first", r.new.Subject.CommonName)
	default:
		return nil
	}
}

// newIssuerKey follows the present issuer, unless no new key can be of its type.
func (a *Authority) newIssuerKey(wanted string) (crypto.Signer, error) {
	keyType, err := ca.ParseKeyType(wanted)
	if wanted == "" {
		if keyType, err = ca.ParseKeyType(string(ca.KeyTypeOf(a.Trust().Issuers[0].PublicKey))); err != nil {
			keyType, err = ca.DefaultKeyType, nil
		}
	}
	if err != nil {
		return nil, errkind.Invalid.Wrap(err)
	}
	key, _, err := a.keys.Generate(keyType)
	return key, err
}

func (a *Authority) publish(ctx context.Context, c Caller, request *pb.RotateCARequest) (bool, error) {
	certs, crls, err := parseSigned(request.GetSigned())
	if err != nil {
		return false, err
	}
	trust := a.Trust()
	certs = slices.DeleteFunc(certs, func(cert *x509.Certificate) bool { return trust.Chain.Find(ca.IssuerID(cert)) != nil })
	if rotationOf(trust).stage == pb.Stage_STAGE_PUBLISHED && len(certs) == 0 {
		return false, nil
	}
	if err := checkSteady(trust); err != nil {
		return false, err
	}
	if request.GetSigned() == nil {
		if certs, err = a.intermediateOfOwnRoot(trust, request); err != nil {
			return false, err
		}
	}
	chain, err := a.withNewIssuer(trust.Chain, certs)
	if err != nil {
		return false, err
	}
	issuer := chain.Certificates()[0]
	if err := a.db.View(ctx, func(v *state.View) error { return checkNotRetired(v, issuer) }); err != nil {
		return false, err
	}
	crl, err := a.signer.SignCRL(ctx, issuer)
	if err != nil {
		return false, err
	}
	return a.installChain(ctx, c, chainChange{
		chain: chain, issuers: []*x509.Certificate{trust.Issuers[0], issuer}, uploads: crls, own: []*pb.CRL{crl},
		action: pb.Action_ACTION_CA_ROTATED, detail: fmt.Sprintf("published the CA %q", issuer.Subject.CommonName),
	})
}

// checkNotRetired keeps an old file from bringing a retired CA back, and with it all that was cut off.
func checkNotRetired(v *state.View, issuer *x509.Certificate) error {
	for _, role := range holderRoles {
		for range v.HoldersUnder(role, ca.IssuerID(issuer)) {
			return errkind.Invalid.Errorf("%q was retired; give --chain only what was signed from a new `fleetpki ca rotate publish --csr FILE`", issuer.Subject.CommonName)
		}
	}
	return nil
}

func (a *Authority) intermediateOfOwnRoot(trust *state.Trust, request *pb.RotateCARequest) ([]*x509.Certificate, error) {
	root, err := a.ownRoot(trust)
	if err != nil {
		return nil, err
	}
	key, err := a.newIssuerKey(request.GetKeyType())
	if err != nil {
		return nil, err
	}
	from, length := a.clock.Span(request.GetTtl().AsDuration())
	cert, err := root.SignReplacement(trust.Issuers[0], signer.NewCAName("issuer"), key.Public(), from, length)
	return []*x509.Certificate{cert}, errkind.Invalid.Wrap(err)
}

// withNewIssuer finds, among certificates that the chain lacks, the one whose key
// the authority made, and returns a chain that begins with it.
func (a *Authority) withNewIssuer(held *ca.Chain, certs []*x509.Certificate) (*ca.Chain, error) {
	i := slices.IndexFunc(certs, func(cert *x509.Certificate) bool {
		_, err := a.keys.KeyOf(cert)
		return err == nil
	})
	if i < 0 {
		return nil, errkind.Invalid.Errorf("no certificate given is for a new key of this authority; have a request from `fleetpki ca rotate publish --csr FILE` signed, and give the result to the authority that made the request")
	}
	issuer := certs[i]
	if slices.ContainsFunc(held.Certificates(), func(cert *x509.Certificate) bool { return ca.SameName(cert.RawSubject, issuer.RawSubject) }) {
		return nil, errkind.Invalid.Errorf("the chain has a CA named %q already, and no error message could tell the two apart; have the request's subject kept", issuer.Subject.CommonName)
	}
	all, err := chainOf(slices.Concat(held.Certificates(), certs))
	if err != nil {
		return nil, err
	}
	added := slices.DeleteFunc(all.Path(issuer), func(cert *x509.Certificate) bool { return held.Find(ca.IssuerID(cert)) != nil })
	chain, err := chainOf(slices.Concat(added, held.Certificates()))
	if err != nil {
		return nil, err
	}
	return chain, a.checkIssuer(chain, issuer)
}

func (a *Authority) activate(ctx context.Context, c Caller, force bool) (bool, error) {
	trust := a.Trust()
	r := rotationOf(trust)
	if r.stage == pb.Stage_STAGE_STEADY {
		return false, errkind.Conflict.Errorf("no new CA is published; run `fleetpki ca rotate publish` first")
	}
	if r.stage == pb.Stage_STAGE_ACTIVATED {
		return false, nil
	}
	if err := a.checkIssuer(trust.Chain, r.new); err != nil {
		return false, err
	}
	if err := a.checkAuthorities(ctx, r, force, "an authority without the new key could sign nothing"); err != nil {
		return false, err
	}
	if err := a.checkFrontends(ctx, trust, force, "a frontend or compiler without the new bundle would refuse the new CA's hosts"); err != nil {
		return false, err
	}
	return a.installChain(ctx, c, chainChange{
		chain: trust.Chain, issuers: []*x509.Certificate{r.new, r.old},
		action: pb.Action_ACTION_CA_ROTATED, detail: fmt.Sprintf("activated the CA %q", r.new.Subject.CommonName),
	})
}

// checkFrontends refuses a step while a frontend, or the compiler beside it, has not taken the last one.
func (a *Authority) checkFrontends(ctx context.Context, trust *state.Trust, force bool, danger string) error {
	stragglers, err := state.Read(ctx, a.db, func(v *state.View) []*pb.Straggler { return a.behindRotation(v, trust) })
	if err != nil || force {
		return err
	}
	return refuseStep(danger, stragglers)
}

// refuseStep returns nil if nobody is behind.
func refuseStep(danger string, stragglers []*pb.Straggler) error {
	if len(stragglers) == 0 {
		return nil
	}
	var reasons []string
	for _, s := range stragglers {
		reasons = append(reasons, s.GetName()+": "+s.GetReason())
	}
	return errkind.Conflict.Errorf("%s (%s); see to that, or pass --force", danger, commit.Clip(strings.Join(reasons, "; "), 2000))
}

func (a *Authority) abandon(ctx context.Context, c Caller) (bool, error) {
	trust := a.Trust()
	r := rotationOf(trust)
	if r.stage != pb.Stage_STAGE_PUBLISHED {
		return false, checkSteady(trust)
	}
	return a.dropIssuer(ctx, c, r.new, r.old, "abandoned", nil)
}

// dropIssuer takes gone out of the bundle, with the CAs that were there for it alone.
func (a *Authority) dropIssuer(ctx context.Context, c Caller, gone, stays *x509.Certificate, verb string, uploads []*x509.RevocationList, own ...*pb.CRL) (bool, error) {
	held := a.Trust().Chain
	among := func(path []*x509.Certificate, cert *x509.Certificate) bool {
		return slices.ContainsFunc(path, func(link *x509.Certificate) bool { return ca.IssuerID(link) == ca.IssuerID(cert) })
	}
	chain, err := chainOf(slices.DeleteFunc(slices.Clone(held.Certificates()), func(cert *x509.Certificate) bool {
		return among(held.Path(gone), cert) && !among(held.Path(stays), cert)
	}))
	if err != nil {
		return false, err
	}
	return a.installChain(ctx, c, chainChange{
		chain: chain, issuers: []*x509.Certificate{stays}, uploads: uploads, own: own,
		action: pb.Action_ACTION_CA_ROTATED, detail: fmt.Sprintf("%s the CA %q", verb, gone.Subject.CommonName),
	})
}
