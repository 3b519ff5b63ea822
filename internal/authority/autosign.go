package authority

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/state"
)

// DefaultAutosignTimeout is how long a policy program may run.
const DefaultAutosignTimeout = 8 * time.Second

// autosignOrHold signs a new request if the operator's rule allows, and else stores it with the reason.
func (a *Authority) autosignOrHold(ctx context.Context, c Caller, request *ca.Request) error {
	if a.autosign == nil {
		return a.hold(ctx, c, request, "")
	}
	if err := a.policy().Check(request.Subject); err != nil {
		return a.hold(ctx, c, request, "not autosigned: "+err.Error())
	}
	reserved, err := state.Read(ctx, a.db, func(v *state.View) string { return a.whyReserved(v, request.Subject) })
	if err != nil {
		return err
	}
	verdict := ca.Verdict{Reason: reserved}
	if reserved == "" {
		verdict = a.autosign.Decide(ctx, request)
	}
	if verdict.Output != "" {
		a.log.Info("the policy program printed", "name", request.Name, "output", verdict.Output)
	}
	if !verdict.Sign {
		return a.hold(ctx, c, request, clip("not autosigned: "+verdict.Reason, 600))
	}
	d, err := a.draftHost(request.Subject, a.lifetime(request, 0))
	if err != nil {
		return err
	}
	_, err = a.change(ctx, c, func(tx *state.Tx) error {
		if reserved := a.whyReserved(&tx.View, request.Subject); reserved != "" {
			return a.putRequest(tx, c, request, "not autosigned: "+reserved)
		}
		if err := checkFree(tx.Host(request.Name), request); err != nil {
			return err
		}
		digest := sha256.Sum256(request.DER)
		tx.Log(requestEvent(pb.Action_ACTION_REQUESTED, request.Name, request.DER, ""))
		d.recordHost(tx, digest[:], pb.Action_ACTION_SIGNED, clip(verdict.Reason, 600))
		return nil
	})
	return err
}

// whyReserved is empty unless a certificate for s could pass for one of our servers or for an admin.
func (a *Authority) whyReserved(v *state.View, s ca.Subject) string {
	if slices.Contains(a.opts.PuppetAdmins, s.Name) {
		return s.Name + " is listed as an admin, so only an admin signs it"
	}
	for _, name := range namesOf(s) {
		if slices.Contains(a.names, name) || v.IsServerName(name, a.now()) {
			return fmt.Sprintf("%s is a name of an authority or a frontend, so only an admin signs it", name)
		}
	}
	return ""
}

// namesOf returns every name and address that a certificate for s would hold.
func namesOf(s ca.Subject) []string {
	return append(ca.SortAltNames(s.AltNames.Plain()).Plain(), s.Name)
}
