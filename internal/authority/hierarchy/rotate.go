package hierarchy

import (
	"context"
	"crypto"
	"crypto/x509"
	"fmt"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// rotation is read off the chain, so that no record of it can disagree. The new
// issuer leads the bundle from its publication on, and signs once it is activated.
type rotation struct {
	stage    pb.Stage
	old, new *x509.Certificate
}

func rotationOf(trust *state.Trust) rotation {
	switch issuers := trust.Issuers; {
	case len(issuers) == 1:
		return rotation{stage: pb.Stage_STAGE_STEADY}
	case issuers[0] == trust.Chain.Certificates()[0]:
		return rotation{pb.Stage_STAGE_ACTIVATED, issuers[1], issuers[0]}
	default:
		return rotation{pb.Stage_STAGE_PUBLISHED, issuers[0], issuers[1]}
	}
}

// InUse returns the issuers that may have hosts. One that has only ever been published has none.
func InUse(trust *state.Trust) []*x509.Certificate {
	if r := rotationOf(trust); r.stage == pb.Stage_STAGE_PUBLISHED && linkOf(trust.Succession, r.new) < 0 {
		return trust.Issuers[:1]
	}
	return trust.Issuers
}

// Rotate takes one step towards a new issuer under the same root.
func (h *Hierarchy) Rotate(ctx context.Context, c commit.Caller, r *pb.RotateCARequest) (changed bool, err error) {
	if err := c.RequireFullAdmin(); err != nil {
		return false, err
	}
	if only := len(r.GetOnly()); (only > 0) != (r.GetStep() == pb.Step_STEP_ACTIVATE_ONLY) || only > maxEarlyHosts {
		return false, errkind.Invalid.Errorf("only an activation names hosts to move first, and then from 1 to %d", maxEarlyHosts)
	}
	n, err := h.prepareStep(ctx, c, r)
	if err != nil {
		return false, err
	}
	if changed, err = h.takeStep(ctx, c, r, n); err != nil || r.GetStep() != pb.Step_STEP_RETIRE && r.GetStep() != pb.Step_STEP_ABANDON {
		return changed, err
	}
	return changed, h.MarkCutOff(ctx)
}

// startsFrom has the steps that wait for the fleet, with the stage that each is taken from.
var startsFrom = map[pb.Step]pb.Stage{
	pb.Step_STEP_ACTIVATE: pb.Stage_STAGE_PUBLISHED, pb.Step_STEP_ACTIVATE_ONLY: pb.Stage_STAGE_PUBLISHED,
	pb.Step_STEP_ABANDON: pb.Stage_STAGE_PUBLISHED, pb.Step_STEP_RETIRE: pb.Stage_STAGE_ACTIVATED,
}

// prepareStep does what takes long, before the step takes TrustLock, which would hold revocations up.
// It returns nil if the step needs no census.
func (h *Hierarchy) prepareStep(ctx context.Context, c commit.Caller, request *pb.RotateCARequest) (*census, error) {
	trust, err := h.db.CurrentTrust(ctx)
	if err != nil || request.GetForce() || rotationOf(trust).stage != startsFrom[request.GetStep()] {
		return nil, err
	}
	concerned := everyHost
	switch request.GetStep() {
	case pb.Step_STEP_ABANDON:
		if signed, err := h.newHasSigned(ctx, trust); !signed {
			return &census{chain: trust.Chain}, err
		}
		fallthrough
	case pb.Step_STEP_RETIRE:
		h.awaitAuthorities(ctx, trust.Issuers[0], true)
	case pb.Step_STEP_ACTIVATE_ONLY:
		concerned = concernsEarlyHosts(request.GetOnly())
		fallthrough
	default:
		h.awaitAuthorities(ctx, trust.Issuers[1], false)
	}
	return h.takeCensus(ctx, c, trust, concerned)
}

func (h *Hierarchy) takeStep(ctx context.Context, c commit.Caller, r *pb.RotateCARequest, n *census) (bool, error) {
	h.signer.TrustLock.Lock()
	defer h.signer.TrustLock.Unlock()
	if trust := h.db.Trust(); !r.GetForce() && rotationOf(trust).stage == startsFrom[r.GetStep()] && (n == nil || n.chain != trust.Chain) {
		return false, errkind.Conflict.Errorf("the CAs changed while the hosts were being counted; look at `fleetpki ca show`, and try again")
	}
	switch r.GetStep() {
	case pb.Step_STEP_PUBLISH:
		return h.publish(ctx, c, r)
	case pb.Step_STEP_ACTIVATE:
		return h.activate(ctx, c, r, n)
	case pb.Step_STEP_ACTIVATE_ONLY:
		return h.activateOnly(ctx, c, r, n)
	case pb.Step_STEP_DEACTIVATE:
		return h.deactivate(ctx, c, r.GetForce())
	case pb.Step_STEP_RETIRE:
		return h.retire(ctx, c, r, n)
	case pb.Step_STEP_ABANDON:
		return h.abandon(ctx, c, r, n)
	default:
		return false, errkind.Invalid.Errorf("this authority knows no such step of a rotation; upgrade it")
	}
}

func checkSteady(trust *state.Trust) error {
	switch r := rotationOf(trust); r.stage {
	case pb.Stage_STAGE_PUBLISHED:
		return errkind.Conflict.Errorf("%q is published already; go on with `fleetpki ca rotate activate`, or take it back with `fleetpki ca rotate abandon`", r.new.Subject.CommonName)
	case pb.Stage_STAGE_ACTIVATED:
		return errkind.Conflict.Errorf("%q signs already; first finish that rotation with `fleetpki ca rotate retire`, or take it back with `fleetpki ca rotate deactivate`", r.new.Subject.CommonName)
	default:
		return nil
	}
}

// newIssuerKey follows the present issuer, unless no new key can be of its type.
func (h *Hierarchy) newIssuerKey(wanted string, inToken bool) (crypto.Signer, error) {
	keyType, err := ca.ParseKeyType(wanted)
	if wanted == "" {
		if keyType, err = ca.ParseKeyType(string(ca.KeyTypeOf(h.db.Trust().Issuers[0].PublicKey))); err != nil {
			keyType, err = ca.DefaultKeyType, nil
		}
	}
	if err != nil {
		return nil, errkind.Invalid.Wrap(err)
	}
	if err := h.keys.Store.CheckToken(inToken); err != nil {
		return nil, errkind.Conflict.Wrap(err)
	}
	return h.keys.Generate(keyType)
}

func (h *Hierarchy) publish(ctx context.Context, c commit.Caller, request *pb.RotateCARequest) (bool, error) {
	certs, crls, err := parseSigned(request.GetSigned())
	if err != nil {
		return false, err
	}
	trust := h.db.Trust()
	certs = slices.DeleteFunc(certs, func(cert *x509.Certificate) bool { return trust.Chain.Find(ca.IssuerID(cert)) != nil })
	if rotationOf(trust).stage == pb.Stage_STAGE_PUBLISHED && len(certs) == 0 {
		return false, nil
	}
	if err := checkSteady(trust); err != nil {
		return false, err
	}
	if request.GetSigned() == nil {
		if certs, err = h.intermediateOfOwnRoot(trust, request); err != nil {
			return false, err
		}
	}
	chain, err := h.withNewIssuer(trust.Chain, certs)
	if err != nil {
		return false, err
	}
	issuer := chain.Certificates()[0]
	if err := h.db.View(ctx, func(v *state.View) error { return checkNotRetired(v, issuer) }); err != nil {
		return false, err
	}
	crl, err := h.signer.SignCRL(ctx, issuer)
	if err != nil {
		return false, err
	}
	return h.installChain(ctx, c, chainChange{
		chain: chain, issuers: []*x509.Certificate{trust.Issuers[0], issuer}, uploads: crls, own: []*pb.CRL{crl},
		action: pb.Action_ACTION_CA_ROTATED, detail: fmt.Sprintf("published the CA %q", issuer.Subject.CommonName),
	})
}

// checkNotRetired keeps an old file from bringing a retired CA back, and with it all that was cut off.
func checkNotRetired(v *state.View, issuer *x509.Certificate) error {
	for _, role := range append(slices.Clip(memberRoles), pb.Role_ROLE_AGENT) {
		for range v.HoldersUnder(role, ca.IssuerID(issuer)) {
			return errkind.Invalid.Errorf("%q was retired; give --chain only what was signed from a new `fleetpki ca rotate publish --csr FILE`", issuer.Subject.CommonName)
		}
	}
	return nil
}

func (h *Hierarchy) intermediateOfOwnRoot(trust *state.Trust, request *pb.RotateCARequest) ([]*x509.Certificate, error) {
	root, err := h.ownRoot(trust)
	if err != nil {
		return nil, err
	}
	key, err := h.newIssuerKey(request.GetKeyType(), request.GetInToken())
	if err != nil {
		return nil, err
	}
	from, length := h.clock.Span(request.GetTtl().AsDuration())
	cert, err := root.SignReplacement(trust.Issuers[0], signer.NewCAName("issuer"), key.Public(), from, length)
	return []*x509.Certificate{cert}, errkind.Invalid.Wrap(err)
}

// withNewIssuer finds, among certificates that the chain lacks, the one whose key
// the authority made, and returns a chain that begins with it.
func (h *Hierarchy) withNewIssuer(held *ca.Chain, certs []*x509.Certificate) (*ca.Chain, error) {
	i := slices.IndexFunc(certs, func(cert *x509.Certificate) bool {
		_, err := h.keys.KeyOf(cert)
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
	return chain, h.checkIssuer(chain, issuer)
}
