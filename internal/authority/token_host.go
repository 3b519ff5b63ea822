package authority

import (
	"bytes"
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
)

// errToken marks the reasons why a token does not admit a host.
var errToken = rpc.TokenRefused.Wrap(errors.New("the token"))

// tokenRefusal is a Conflict, since Unauthenticated would read as a fault of the frontend that forwards it.
func tokenRefusal(format string, args ...any) error {
	return errkind.Conflict.Errorf("%w %s", errToken, fmt.Sprintf(format, args...))
}

// hostUse is one name's use of an agent's token, which covers a key of each of its kinds.
type hostUse struct {
	id, holder string
	token      *pb.Token
	// redemption is nil if the name has not used the token yet.
	redemption *pb.Redemption
}

// findHostUse returns the use that a claim would make of its token, or why the token is not for it.
func findHostUse(v *state.View, kind pb.Kind, claim token.Claim, proof *pb.TokenProof) (hostUse, error) {
	u := hostUse{id: token.ID(proof.GetTokenKey()), holder: strings.ToLower(claim.Name)}
	u.token = v.Token(u.id)
	if !claim.ProvedBy(proof) || !bytes.Equal(u.token.GetPublicKey(), proof.GetTokenKey()) {
		return u, tokenRefusal("is mistyped, or is not from this authority%s; copy the whole line that `fleetpki token create --role agent` prints", voidedTokens(v))
	}
	grant := u.token.GetGrant()
	pattern := grant.GetName()
	if kind == pb.Kind_KIND_PUPPET {
		pattern = strings.ToLower(pattern)
	}
	switch {
	case grant.GetRole() != pb.Role_ROLE_AGENT:
		return u, tokenRefusal("%s is for the role %s; make one with `fleetpki token create --role agent`", u.id, display.Word(grant.GetRole()))
	case !slices.Contains(tokenKinds(u.token), kind):
		return u, tokenRefusal("%s is limited to %s; make one with `fleetpki token create --role agent --kind %s`", u.id, display.Word(u.token.GetKind()), display.Word(kind))
	case claim.Name != pattern && !glob.Match(pattern, claim.Name), !(Caller{Grant: grant}).Covers(claim.Name):
		return u, tokenRefusal("%s is for %q, which does not cover %q; correct the name, or make a token for it", u.id, grant.GetName(), claim.Name)
	}
	u.redemption = v.Redemption(u.id, u.holder)
	return u, nil
}

// checkOpen says why the token cannot admit this name's key of a kind now.
func (u hostUse) checkOpen(v *state.View, kind pb.Kind, now time.Time) error {
	s := tokenState(v, u.token, now)
	switch {
	case u.taken(kind), u.firstKeyWithdrawn(v):
		s = pb.TokenState_TOKEN_STATE_SPENT
	case s == pb.TokenState_TOKEN_STATE_SPENT && u.redemption != nil && now.After(u.token.GetExpires().AsTime()):
		s = pb.TokenState_TOKEN_STATE_EXPIRED
	case s == pb.TokenState_TOKEN_STATE_USABLE, s == pb.TokenState_TOKEN_STATE_SPENT && u.redemption != nil:
		return nil
	}
	return tokenRefusal("%s %s", u.id, whyUnusable(u.token, s))
}

// taken reports whether the name has had its key of a kind.
func (u hostUse) taken(kind pb.Kind) bool {
	if kind == pb.Kind_KIND_PUPPET {
		return u.redemption.GetCertificate() != nil
	}
	return u.redemption.GetSaltIdentity() != ""
}

// firstKeyWithdrawn keeps a host that was cut off from coming back by the other half of its use.
func (u hostUse) firstKeyWithdrawn(v *state.View) bool {
	if first, err := x509.ParseCertificate(u.redemption.GetCertificate()); err == nil {
		host := v.Host(u.holder)
		held, err := x509.ParseCertificate(host.GetCertificate())
		return err != nil || host.GetRevoked() || !ca.SameKey(held.PublicKey, first.PublicKey)
	}
	// A use does not record the letter case of its Salt id, so a key that is not found proves nothing.
	return slices.ContainsFunc([]string{u.holder, u.token.GetGrant().GetName()}, func(id string) bool {
		return state.FindKey(v.Minion(id), u.redemption.GetSaltIdentity()).GetState() == pb.State_STATE_REJECTED
	})
}

func (u hostUse) needsReplace(name string) error {
	return tokenRefusal("%s cannot take %q from the key that has or had it; if the host was rebuilt, make the token with --replace", u.id, name)
}

func (u hostUse) detail() string { return "with token " + u.id + " from " + u.token.GetCreatedBy() }

// signByToken signs a request that a token admits. The old holder, if the token
// replaces one, is revoked in the same transaction.
func (a *Authority) signByToken(ctx context.Context, c Caller, request submission) error {
	var subject ca.Subject
	if err := a.db.View(ctx, func(v *state.View) (err error) {
		_, subject, err = a.admitHost(v, request)
		return err
	}); errors.Is(err, errRepeat) {
		// The first attempt may have failed between revoking the old holder and the CRL.
		return cmp.Or(a.signer.RefreshCRLs(ctx), err)
	} else if err != nil {
		return err
	}
	d, err := a.signer.SignHost(subject, a.lifetime(request.AutoRenew, 0))
	if err != nil {
		return err
	}
	if _, err := a.commit.Change(ctx, c, func(tx *state.Tx) error {
		use, latest, err := a.admitHost(&tx.View, request)
		if err != nil {
			return err
		}
		if !reflect.DeepEqual(latest, subject) {
			return errkind.Unavailable.Errorf("the certificate of %s changed just now; try again", request.Name)
		}
		if use.token.GetReplace() {
			tx.RevokeAll(pb.Role_ROLE_AGENT, request.Name, state.ReasonSuperseded)
		}
		// A stranger's waiting request must not keep the token's holder out.
		if host := tx.Host(request.Name); host.GetRequest() != nil && !holdsKey(host, request.Request) {
			tx.Log(state.HostEvent(pb.Action_ACTION_REJECTED, host, "another key came with a token"))
		}
		request.recordSigned(tx, d, use.detail())
		tx.PutRedemption(use.id, use.holder, &pb.Redemption{Certificate: d.Cert.Raw, SaltIdentity: use.redemption.GetSaltIdentity()})
		return nil
	}); err != nil {
		return err
	}
	return a.signer.RefreshCRLs(ctx)
}

// admitHost returns the use that a request makes of its token, and what it is to be certified as.
func (a *Authority) admitHost(v *state.View, request submission) (use hostUse, subject ca.Subject, err error) {
	if use, err = findHostUse(v, pb.Kind_KIND_PUPPET, request.claim, request.proof); err != nil {
		return use, subject, err
	}
	host := v.Host(request.Name)
	if state.HostState(host) == pb.State_STATE_SIGNED && holdsKey(host, request.Request) && (use.taken(pb.Kind_KIND_PUPPET) || !use.token.GetReplace()) {
		return use, subject, checkFree(host, request.Request)
	}
	if err := use.checkOpen(v, pb.Kind_KIND_PUPPET, a.now()); err != nil {
		return use, subject, err
	}
	if !use.token.GetReplace() && (host.GetCertificate() != nil || host == nil && v.HoldsSerials(request.Name, a.now())) {
		return use, subject, use.needsReplace(request.Name)
	}
	if err := a.checkTokenGrants(use, request.Subject); err != nil {
		return use, subject, err
	}
	grant := use.token.GetGrant()
	if reserved := a.whyReserved(v, ca.Subject{Name: request.Name}); reserved != "" && (len(grant.GetPatterns()) > 0 || !strings.EqualFold(grant.GetName(), request.Name)) {
		return use, subject, tokenRefusal("%s does not name it exactly, and %s", use.id, reserved)
	}
	subject, err = a.subjectAfterReplace(use, host, request.Subject)
	return use, subject, err
}

// checkTokenGrants keeps a certificate's alt names and extensions to what the token allows.
func (a *Authority) checkTokenGrants(use hostUse, s ca.Subject) error {
	grant := use.token.GetGrant()
	for _, name := range ca.SortAltNames(s.AltNames.Besides(s.Name).Plain()).Plain() {
		if !slices.Contains(grant.GetAltNames(), name) {
			return tokenRefusal("%s does not allow the alt name %q; make one with --alt-name", use.id, name)
		}
	}
	limited := len(grant.GetPatterns()) > 0
	trust := a.Trust()
	if err := trust.Chain.CheckNames(trust.Issuers[0], s); err != nil {
		return tokenRefusal("%s is sound, but this is %v", use.id, err)
	}
	if err := (ca.Policy{AltNames: true, AuthorizationExtensions: a.settings().AllowAuthorizationExtensions && !limited}).Check(s); err != nil {
		return tokenRefusal("%s does not cover this: %v", use.id, err)
	}
	return nil
}

// holdsKey reports whether a host's request or certificate is for the key of request.
func holdsKey(host *pb.Host, request *ca.Request) bool {
	if waiting := host.GetRequest(); waiting != nil {
		held, err := ca.DecodeRequest(waiting.GetDer())
		return err == nil && ca.SameKey(held.PublicKey, request.PublicKey)
	}
	held, err := x509.ParseCertificate(host.GetCertificate())
	return err == nil && ca.SameKey(held.PublicKey, request.PublicKey)
}
