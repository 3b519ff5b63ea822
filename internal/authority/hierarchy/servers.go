package hierarchy

import (
	"cmp"
	"context"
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
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
)

// checkFrontends refuses a step while a frontend, or the compiler beside it, has not taken the last one.
func (h *Hierarchy) checkFrontends(ctx context.Context, trust *state.Trust, danger string) error {
	stragglers, err := state.Read(ctx, h.db, func(v *state.View) []*pb.Straggler { return h.behindRotation(v, trust) })
	if err != nil {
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

// behindRotation returns the frontends that have yet to enforce a rotation's last step. Each
// step makes a generation of CRLs, which a frontend holds back while its compiler is due a reload.
func (h *Hierarchy) behindRotation(v *state.View, trust *state.Trust) []*pb.Straggler {
	// The new issuer's CRL was signed just before the change that published it, or later.
	published := min(trust.Lists[ca.IssuerID(rotationOf(trust).new)].Revision+1, v.Head().Revision)
	return h.feed.Stragglers(v, published, trust.Generation)
}

// authoritiesBehind returns the authorities, this one included, that cannot sign for a CA or, with serving, do not serve under it.
// It goes by what each says that it has, so a note from before the last step holds the next one up.
func (h *Hierarchy) authoritiesBehind(v *state.View, issuer *x509.Certificate, serving bool) (behind []*pb.Straggler) {
	id, key, other := ca.IssuerID(issuer), "new", "old"
	if issuer == rotationOf(h.db.Trust()).old {
		key, other = other, key
	}
	for _, note := range h.cluster.Notes() {
		switch {
		case !slices.Contains(note.GetSignsFor(), id):
			behind = append(behind, &pb.Straggler{Name: note.GetName(), Reason: fmt.Sprintf(
				"it cannot sign with the %s key; copy %s there from the authority that made it, or see `fleetpki doctor`", key, h.keys.Store.FilesOf(id))})
		case serving && !owncert.AllUnder(note.GetServesUnder(), issuer):
			behind = append(behind, &pb.Straggler{Name: note.GetName(), Reason: "it still serves under the " + other + " CA; if that lasts, `fleetpki doctor` says why"})
		}
	}
	for _, unknown := range h.cluster.Unknown(v) {
		behind = append(behind, &pb.Straggler{Name: unknown.GetSubject(), Reason: finding.Text(unknown)})
	}
	return behind
}

// checkAuthorities refuses a step while an authority is not known to be ready for it.
func (h *Hierarchy) checkAuthorities(ctx context.Context, issuer *x509.Certificate, serving bool, danger string) error {
	if err := h.cluster.Fetch(ctx); err != nil {
		return err
	}
	behind, err := state.Read(ctx, h.db, func(v *state.View) []*pb.Straggler { return h.authoritiesBehind(v, issuer, serving) })
	return cmp.Or(err, refuseStep(danger, behind))
}

// awaitAuthorities gives each the time to notice a key that was just copied, or a step that was just
// taken, and to say so.
func (h *Hierarchy) awaitAuthorities(ctx context.Context, issuer *x509.Certificate, serving bool) {
	ctx, cancel := context.WithTimeout(ctx, 2*cluster.Heartbeat)
	defer cancel()
	for {
		if h.signer.CheckKeys(ctx); h.checkAuthorities(ctx, issuer, serving, "") == nil {
			return
		}
		select {
		case <-time.After(cluster.Heartbeat / 10):
		case <-ctx.Done():
			return
		}
	}
}
