package hierarchy

import (
	"cmp"
	"context"
	"crypto"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/cluster"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/owncert"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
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

// InUse returns the issuers that may have hosts. One that is only published has none.
func InUse(trust *state.Trust) []*x509.Certificate {
	if rotationOf(trust).stage == pb.Stage_STAGE_PUBLISHED {
		return trust.Issuers[:1]
	}
	return trust.Issuers
}

// Rotate takes one step towards a new issuer under the same root.
func (h *Hierarchy) Rotate(ctx context.Context, c commit.Caller, r *pb.RotateCARequest) (changed bool, err error) {
	if err := c.RequireFullAdmin(); err != nil {
		return false, err
	}
	if !r.GetForce() {
		h.awaitAuthorities(ctx, r.GetStep())
	}
	h.signer.TrustLock.Lock()
	defer h.signer.TrustLock.Unlock()
	switch r.GetStep() {
	case pb.Step_STEP_PUBLISH:
		return h.publish(ctx, c, r)
	case pb.Step_STEP_ACTIVATE:
		return h.activate(ctx, c, r.GetForce())
	case pb.Step_STEP_RETIRE:
		return h.retire(ctx, c, r)
	case pb.Step_STEP_ABANDON:
		return h.abandon(ctx, c)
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
func (h *Hierarchy) newIssuerKey(wanted string) (crypto.Signer, error) {
	keyType, err := ca.ParseKeyType(wanted)
	if wanted == "" {
		if keyType, err = ca.ParseKeyType(string(ca.KeyTypeOf(h.db.Trust().Issuers[0].PublicKey))); err != nil {
			keyType, err = ca.DefaultKeyType, nil
		}
	}
	if err != nil {
		return nil, errkind.Invalid.Wrap(err)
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
	for _, role := range holderRoles {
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
	key, err := h.newIssuerKey(request.GetKeyType())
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

func (h *Hierarchy) activate(ctx context.Context, c commit.Caller, force bool) (bool, error) {
	trust := h.db.Trust()
	r := rotationOf(trust)
	if r.stage == pb.Stage_STAGE_STEADY {
		return false, errkind.Conflict.Errorf("no new CA is published; run `fleetpki ca rotate publish` first")
	}
	if r.stage == pb.Stage_STAGE_ACTIVATED {
		return false, nil
	}
	if err := h.checkIssuer(trust.Chain, r.new); err != nil {
		return false, err
	}
	if err := h.checkAuthorities(ctx, r, force, "an authority without the new key could sign nothing"); err != nil {
		return false, err
	}
	if err := h.checkFrontends(ctx, trust, force, "a frontend or compiler without the new bundle would refuse the new CA's hosts"); err != nil {
		return false, err
	}
	return h.installChain(ctx, c, chainChange{
		chain: trust.Chain, issuers: []*x509.Certificate{r.new, r.old},
		action: pb.Action_ACTION_CA_ROTATED, detail: fmt.Sprintf("activated the CA %q", r.new.Subject.CommonName),
	})
}

// checkFrontends refuses a step while a frontend, or the compiler beside it, has not taken the last one.
func (h *Hierarchy) checkFrontends(ctx context.Context, trust *state.Trust, force bool, danger string) error {
	stragglers, err := state.Read(ctx, h.db, func(v *state.View) []*pb.Straggler { return h.behindRotation(v, trust) })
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

func (h *Hierarchy) abandon(ctx context.Context, c commit.Caller) (bool, error) {
	trust := h.db.Trust()
	r := rotationOf(trust)
	if r.stage != pb.Stage_STAGE_PUBLISHED {
		return false, checkSteady(trust)
	}
	return h.dropIssuer(ctx, c, r.new, r.old, "abandoned", nil)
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

// behindRotation returns the frontends that have yet to enforce a rotation's last step. Each
// step makes a generation of CRLs, which a frontend holds back while its compiler is due a reload.
func (h *Hierarchy) behindRotation(v *state.View, trust *state.Trust) []*pb.Straggler {
	// The new issuer's CRL was signed just before the change that published it, or later.
	published := min(trust.Lists[ca.IssuerID(rotationOf(trust).new)].Revision+1, v.Head().Revision)
	return h.feed.Stragglers(v, published, trust.Generation)
}

// authoritiesBehind returns the authorities, this one included, that a rotation's next step could cut off.
// It goes by what each says that it has, so a note from before the last step holds the next one up.
func (h *Hierarchy) authoritiesBehind(v *state.View, r rotation) (behind []*pb.Straggler) {
	id := ca.IssuerID(r.new)
	for _, note := range h.cluster.Notes() {
		switch {
		case note.GetName() == "":
		case !slices.Contains(note.GetSignsFor(), id):
			behind = append(behind, &pb.Straggler{Name: note.GetName(), Reason: fmt.Sprintf(
				"it cannot sign with the new key; copy %s there from the authority that made it, or see `fleetpki doctor`", custody.Path("", id))})
		case r.stage == pb.Stage_STAGE_ACTIVATED && !owncert.AllUnder(note.GetServesUnder(), r.new):
			behind = append(behind, &pb.Straggler{Name: note.GetName(), Reason: "it still serves under the old CA; if that lasts, `fleetpki doctor` says why"})
		}
	}
	for _, unknown := range h.cluster.Unknown(v) {
		behind = append(behind, &pb.Straggler{Name: unknown.GetSubject(), Reason: finding.Text(unknown)})
	}
	return behind
}

// checkAuthorities refuses a step while an authority is not known to be ready for it.
func (h *Hierarchy) checkAuthorities(ctx context.Context, r rotation, force bool, danger string) error {
	if force {
		return nil
	}
	if err := h.cluster.Fetch(ctx); err != nil {
		return err
	}
	behind, err := state.Read(ctx, h.db, func(v *state.View) []*pb.Straggler { return h.authoritiesBehind(v, r) })
	return cmp.Or(err, refuseStep(danger, behind))
}

// awaitAuthorities gives each the time to notice a key that was just copied, or a step that was just
// taken, and to say so. It comes before the step takes TrustLock, which would hold revocations up.
func (h *Hierarchy) awaitAuthorities(ctx context.Context, step pb.Step) {
	ctx, cancel := context.WithTimeout(ctx, 2*cluster.Heartbeat)
	defer cancel()
	from := map[pb.Step]pb.Stage{pb.Step_STEP_ACTIVATE: pb.Stage_STAGE_PUBLISHED, pb.Step_STEP_RETIRE: pb.Stage_STAGE_ACTIVATED}[step]
	for {
		trust, err := h.db.CurrentTrust(ctx)
		if err != nil || rotationOf(trust).stage != from {
			return
		}
		if h.signer.CheckKeys(ctx); h.checkAuthorities(ctx, rotationOf(trust), false, "") == nil {
			return
		}
		select {
		case <-time.After(cluster.Heartbeat / 10):
		case <-ctx.Done():
			return
		}
	}
}
