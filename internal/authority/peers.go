package authority

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
)

// The authorities of a database are those with a live server certificate, whose record
// names its holder. That list outlasts a failover, which notes do not. One that is gone drops
// off it when its certificates end or are revoked, since no client then takes it for an authority.

const unnamedPeer = "another authority"

var (
	peerAwayCheck    = finding.Check{Code: "authority-away", Level: finding.Unknown}
	peerVersionCheck = finding.Check{Code: "authority-version", Level: finding.Unknown, Fix: "upgrade fleetpki on every authority, and restart it"}
)

// nameOf returns HOST:DIR, which stays the same over restarts and says where to look.
func nameOf(dir datadir.Dir) string {
	host, _ := os.Hostname() // Without it, the directory is still a name.
	path, _ := filepath.Abs(string(dir))
	return strings.ToValidUTF8(host+":"+cmp.Or(path, string(dir)), "\uFFFD")
}

func (a *Authority) ownNote() *pb.AuthorityNote {
	return &pb.AuthorityNote{Name: cmp.Or(a.name, commit.OwnSubject), SignsFor: a.keyHealth.report().signsFor, ServesUnder: a.servesUnder()}
}

// liveListeners returns the server certificates by which a client would take someone for an authority.
func (a *Authority) liveListeners(v *state.View) []*pb.Issuance {
	return slices.DeleteFunc(v.LiveCertificates(pb.Role_ROLE_AUTHORITY, "", a.now()), func(i *pb.Issuance) bool { return !signer.IssuesLeaves(a.Trust(), i.GetIssuerId()) })
}

func (a *Authority) serves(name string) bool {
	return name == a.name || slices.ContainsFunc(a.frontends.servingPeers(), func(note *pb.AuthorityNote) bool { return note.GetName() == name })
}

// unknownPeers has a finding for each authority of which nobody knows what it can do.
func (a *Authority) unknownPeers(v *state.View) (findings []*pb.HealthFinding) {
	if a.db.Shared() == nil {
		return nil
	}
	var away []string
	for _, issuance := range a.liveListeners(v) {
		if name := issuance.GetAuthority(); name != "" && !a.serves(name) {
			away = append(away, name)
		}
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(away))) {
		findings = append(findings, peerAwayCheck.Found(name, errkind.WithFix(
			"start it, or if it is gone for good run `"+display.Shell("fleetpki", "store", "forget", name)+"`",
			"it is stopped or does not reach the database, so nobody knows which keys it has")))
	}
	if a.serves("") {
		findings = append(findings, peerVersionCheck.Foundf(unnamedPeer, "its release does not report which keys it has"))
	}
	return findings
}

// peerFindings returns what the other authorities have found about themselves, and which of them do not say.
func (a *Authority) peerFindings(v *state.View) (findings []*pb.HealthFinding) {
	for _, note := range a.frontends.servingPeers() {
		findings = append(findings, note.GetFindings()...)
	}
	return append(findings, a.unknownPeers(v)...)
}

// authoritiesBehind returns the authorities, this one included, that a rotation's next step could cut off.
// It goes by what each says that it has, so a note from before the last step holds the next one up.
func (a *Authority) authoritiesBehind(v *state.View, r rotation) (behind []*pb.Straggler) {
	id := ca.IssuerID(r.new)
	for _, note := range append([]*pb.AuthorityNote{a.ownNote()}, a.frontends.servingPeers()...) {
		switch {
		case note.GetName() == "":
		case !slices.Contains(note.GetSignsFor(), id):
			behind = append(behind, &pb.Straggler{Name: note.GetName(), Reason: fmt.Sprintf(
				"it cannot sign with the new key; copy %s there from the authority that made it, or see `fleetpki doctor`", custody.Path("", id))})
		case r.stage == pb.Stage_STAGE_ACTIVATED && !only(note.GetServesUnder(), r.new):
			behind = append(behind, &pb.Straggler{Name: note.GetName(), Reason: "it still serves under the old CA; if that lasts, `fleetpki doctor` says why"})
		}
	}
	for _, unknown := range a.unknownPeers(v) {
		behind = append(behind, &pb.Straggler{Name: unknown.GetSubject(), Reason: finding.Text(unknown)})
	}
	return behind
}

// checkAuthorities refuses a step while an authority is not known to be ready for it.
func (a *Authority) checkAuthorities(ctx context.Context, r rotation, force bool, danger string) error {
	if force {
		return nil
	}
	if a.db.Shared() != nil {
		if err := a.fetchNotes(ctx); err != nil {
			return err
		}
	}
	behind, err := state.Read(ctx, a.db, func(v *state.View) []*pb.Straggler { return a.authoritiesBehind(v, r) })
	return cmp.Or(err, refuseStep(danger, behind))
}

// awaitAuthorities gives each the time to notice a key that was just copied, or a step that was just
// taken, and to say so. It comes before the step takes TrustLock, which would hold revocations up.
func (a *Authority) awaitAuthorities(ctx context.Context, step pb.Step) {
	ctx, cancel := context.WithTimeout(ctx, 2*heartbeat)
	defer cancel()
	from := map[pb.Step]pb.Stage{pb.Step_STEP_ACTIVATE: pb.Stage_STAGE_PUBLISHED, pb.Step_STEP_RETIRE: pb.Stage_STAGE_ACTIVATED}[step]
	for {
		trust, err := a.CurrentTrust(ctx)
		if err != nil || rotationOf(trust).stage != from {
			return
		}
		if a.checkKeys(ctx); a.checkAuthorities(ctx, rotationOf(trust), false, "") == nil {
			return
		}
		select {
		case <-time.After(4 * notePause):
		case <-ctx.Done():
			return
		}
	}
}

// ForgetAuthority revokes the server certificates of an authority that is away.
func (a *Authority) ForgetAuthority(ctx context.Context, c Caller, name string) (changed bool, err error) {
	if err := c.RequireFullAdmin(); err != nil {
		return false, err
	}
	if a.db.Shared() == nil {
		return false, errkind.Conflict.Errorf("an embedded store has only this authority, so there is none to forget")
	}
	if err := a.fetchNotes(ctx); err != nil {
		return false, err
	}
	held := func(i *pb.Issuance) bool { return name != "" && i.GetAuthority() == name }
	if _, err := a.commit.Change(ctx, c, func(tx *state.Tx) error {
		if !slices.ContainsFunc(tx.IssuedTo(pb.Role_ROLE_AUTHORITY, ""), held) {
			return errkind.NotFound.Errorf("no authority is called %.300q; give it as `fleetpki doctor` names it", name)
		}
		if a.serves(name) {
			return errkind.Conflict.Errorf("%s still serves; stop it first, and wait %s if it was killed", name, peerSilence)
		}
		for _, issuance := range a.liveListeners(&tx.View) {
			if held(issuance) {
				tx.Revoke(issuance, state.ReasonCessationOfOperation)
			}
		}
		changed = len(tx.Events()) > 0
		return nil
	}); err != nil {
		return false, err
	}
	return changed, a.signer.RefreshCRLs(ctx)
}
