package hierarchy

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/state"
)

// maxEarlyHosts bounds the chain's record, which names them.
const maxEarlyHosts = 100

var errNonePublished = errkind.Conflict.Errorf("no new CA is published; run `fleetpki ca rotate publish` first")

func (h *Hierarchy) activate(ctx context.Context, c commit.Caller, request *pb.RotateCARequest, n *census) (bool, error) {
	trust := h.db.Trust()
	r := rotationOf(trust)
	if r.stage == pb.Stage_STAGE_STEADY {
		return false, errNonePublished
	}
	if r.stage == pb.Stage_STAGE_ACTIVATED {
		return false, nil
	}
	if err := h.checkReady(ctx, trust, request, n, "hosts"); err != nil {
		return false, err
	}
	line, err := h.successionToNew(trust)
	if err != nil {
		return false, err
	}
	return h.installChain(ctx, c, chainChange{
		chain: trust.Chain, issuers: []*x509.Certificate{r.new, r.old}, succession: line,
		action: pb.Action_ACTION_CA_ROTATED, detail: fmt.Sprintf("activated the CA %q", r.new.Subject.CommonName),
	})
}

// checkReady refuses to have the new CA sign while anybody could not sign with it, or verify what it signs.
func (h *Hierarchy) checkReady(ctx context.Context, trust *state.Trust, request *pb.RotateCARequest, n *census, hosts string) error {
	r := rotationOf(trust)
	if err := h.checkIssuer(trust.Chain, r.new); err != nil || request.GetForce() {
		return err
	}
	if err := h.checkAuthorities(ctx, r.new, false, "an authority without the new key could sign nothing"); err != nil {
		return err
	}
	if err := h.checkFrontends(ctx, trust, "a frontend or compiler without the new bundle would refuse the new CA's hosts"); err != nil {
		return err
	}
	var causes, fixes []string
	if n.lagging.GetCount() > 0 {
		causes = append(causes, fmt.Sprintf("some lack it or its CRL (%s)", someOf(n.lagging)))
		fixes = append(fixes, "wait for `fleetpki renew puppet` to run on those of `fleetpki list --lagging`, clean any that are gone, or pass --force")
	}
	if n.unknown.GetCount() > 0 && !request.GetAllowUnknown() {
		causes = append(causes, fmt.Sprintf("nobody knows what %d of them hold", n.unknown.GetCount()))
		fixes = append(fixes, "run `fleetpki renew puppet` on those of `fleetpki list --unknown`, or refresh them another way and pass --allow-unknown")
	}
	if len(causes) == 0 {
		return nil
	}
	return errkind.Conflict.Errorf("%s stop without the new CA, and %s; %s", hosts, strings.Join(causes, ", and "), strings.Join(fixes, "; "))
}

// activateOnly has the new CA sign for some hosts, besides any that were named before.
func (h *Hierarchy) activateOnly(ctx context.Context, c commit.Caller, request *pb.RotateCARequest, n *census) (bool, error) {
	trust := h.db.Trust()
	r := rotationOf(trust)
	if r.stage == pb.Stage_STAGE_STEADY {
		return false, errNonePublished
	}
	if r.stage == pb.Stage_STAGE_ACTIVATED {
		return false, errkind.Conflict.Errorf("%q signs for every host already; to go back to a few, run `fleetpki ca rotate deactivate` first", r.new.Subject.CommonName)
	}
	early := slices.Compact(slices.Sorted(slices.Values(slices.Concat(trust.EarlyHosts, request.GetOnly()))))
	if len(early) > maxEarlyHosts {
		return false, errkind.Invalid.Errorf("at most %d hosts can move first; name fewer, or activate the new CA for all", maxEarlyHosts)
	}
	if len(early) == len(trust.EarlyHosts) {
		return false, nil
	}
	if err := h.db.View(ctx, func(v *state.View) error { return h.checkEarlyHosts(v, request.GetOnly()) }); err != nil {
		return false, err
	}
	if err := h.checkReady(ctx, trust, request, n, "the named hosts, and any server that they call (which is any host with alt names),"); err != nil {
		return false, err
	}
	line, err := h.successionBack(trust)
	if err != nil {
		return false, err
	}
	return h.installChain(ctx, c, chainChange{
		chain: trust.Chain, issuers: trust.Issuers, succession: line, earlyHosts: early, action: pb.Action_ACTION_CA_ROTATED,
		detail: fmt.Sprintf("activated the CA %q only for %s", r.new.Subject.CommonName, display.Names(request.GetOnly())),
	})
}

func (h *Hierarchy) checkEarlyHosts(v *state.View, names []string) error {
	judge := h.Judge(v)
	for _, name := range names {
		switch holder := v.Holder(name); {
		case state.HostState(holder.Host) != pb.State_STATE_SIGNED:
			return errkind.NotFound.Errorf("%.300q is not a signed host; give whole certnames, as `fleetpki list --state signed` prints them", name)
		case judge.mirrored(name, holder.Served):
			return errkind.Conflict.Errorf("%s is a compiler, which every agent must be able to verify, so it moves with the whole fleet; leave it out", name)
		}
	}
	return nil
}

// concernsEarlyHosts selects the named hosts, and those that may have to verify them. No record says
// which hosts are servers, but a compiler or a PuppetDB is dialled by an alt name as a rule.
func concernsEarlyHosts(names []string) func(state.Holder) bool {
	return func(holder state.Holder) bool {
		if slices.Contains(names, holder.Name) {
			return true
		}
		cert, err := x509.ParseCertificate(holder.Host.GetCertificate())
		return err == nil && len(ca.SubjectOf(cert).AltNames.Besides(holder.Name).Plain()) > 0
	}
}

// deactivate has the old CA sign for everyone again. It waits for nobody, since nobody has stopped trusting that.
func (h *Hierarchy) deactivate(ctx context.Context, c commit.Caller, force bool) (bool, error) {
	trust := h.db.Trust()
	r := rotationOf(trust)
	if r.stage == pb.Stage_STAGE_STEADY {
		return false, errkind.Conflict.Errorf("no rotation is under way, and one cannot be taken back after its retirement; to replace the CA that signs, run `fleetpki ca rotate publish`")
	}
	if r.stage == pb.Stage_STAGE_PUBLISHED && len(trust.EarlyHosts) == 0 {
		return false, nil
	}
	if err := h.checkIssuer(trust.Chain, r.old); err != nil {
		return false, err
	}
	if _, err := h.keys.KeyOf(r.old); err != nil {
		return false, errkind.Conflict.Wrap(err)
	}
	line, err := h.successionBack(trust)
	// The loss of the new key is one reason to go back. Under a root of the fleet's own, no pin needs its link.
	if root := trust.Chain.Root(); err != nil && len(trust.Succession) > 1 {
		if !force && peerid.PinOf(root, r.new) != peerid.PinOf(root, r.old) {
			return false, errkind.Conflict.Errorf("the new CA cannot vouch for the old one (%w), so frontends and admins that have moved would have to join again; see to that, or pass --force", err)
		}
		line, err = trust.Succession[:len(trust.Succession)-1], nil
	}
	if err != nil {
		return false, err
	}
	return h.installChain(ctx, c, chainChange{
		chain: trust.Chain, issuers: []*x509.Certificate{r.old, r.new}, succession: line,
		action: pb.Action_ACTION_CA_ROTATED, detail: fmt.Sprintf("deactivated the CA %q", r.new.Subject.CommonName),
	})
}
