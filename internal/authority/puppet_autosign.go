package authority

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/state"
)

// DefaultAutosignTimeout is how long a policy program may run.
const DefaultAutosignTimeout = 8 * time.Second

// autosignOrHold signs a new request if the operator's rule allows, and else stores it with the reason.
func (a *Authority) autosignOrHold(ctx context.Context, c Caller, request submission) error {
	autosign := a.settings().autosign
	if autosign == nil {
		return a.hold(ctx, c, request, "")
	}
	if err := a.checkSignable(a.policy(), request.Subject); err != nil {
		return a.hold(ctx, c, request, "not autosigned: "+err.Error())
	}
	reserved, err := state.Read(ctx, a.db, func(v *state.View) string { return a.whyReserved(v, request.Subject) })
	if err != nil {
		return err
	}
	verdict := ca.Verdict{Reason: reserved}
	if reserved == "" {
		verdict = autosign.Decide(ctx, request.Request)
	}
	if verdict.Output != "" {
		a.commit.QuotaLog().Info("the policy program printed", "name", request.Name, "output", verdict.Output)
	}
	if !verdict.Sign {
		return a.hold(ctx, c, request, commit.Clip("not autosigned: "+verdict.Reason, 600))
	}
	d, err := a.signer.SignHost(request.Subject, a.lifetime(request.AutoRenew, 0))
	if err != nil {
		return err
	}
	_, err = a.commit.Change(ctx, c, func(tx *state.Tx) error {
		if reserved := a.whyReserved(&tx.View, request.Subject); reserved != "" {
			return a.putRequest(tx, c, request, "not autosigned: "+reserved)
		}
		if err := checkUnheld(tx, request.Request); err != nil {
			return err
		}
		request.recordSigned(tx, d, commit.Clip(verdict.Reason, 600))
		return nil
	})
	return err
}

// whyReserved is empty unless a certificate for s could pass for one of our servers or for an admin.
func (a *Authority) whyReserved(v *state.View, s ca.Subject) string {
	if slices.Contains(a.settings().PuppetAdmins, s.Name) {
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
