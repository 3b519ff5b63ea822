package authority

import (
	"bytes"
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/display"
	"github.com/fleetpki/fleetpki/internal/errkind"
	"github.com/fleetpki/fleetpki/internal/glob"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/token"
)

// errToken marks the reasons why a token does not admit a host.
var errToken = errors.New(errkind.TokenWords)

// tokenRefusal is a Conflict, since Unauthenticated would read as a fault of the frontend that forwards it.
func tokenRefusal(format string, args ...any) error {
	return errkind.Conflict.Errorf("%w %s", errToken, fmt.Sprintf(format, args...))
}

// hostUse is one name's use of an agent's token, which covers a key of each kind.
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
		return u, tokenRefusal("is mistyped, or is not from this authority; copy the whole line that `fleetpki token create --role agent` prints")
	}
	grant := u.token.GetGrant()
	pattern := grant.GetName()
	if kind == pb.Kind_KIND_PUPPET {
		pattern = strings.ToLower(pattern)
	}
	switch {
	case grant.GetRole() != pb.Role_ROLE_AGENT:
		return u, tokenRefusal("%s is for the role %s; make one with `fleetpki token create --role agent`", u.id, display.Word(grant.GetRole()))
	case claim.Name != pattern && !glob.Match(pattern, claim.Name), !(Caller{grant: grant}).covers(claim.Name):
		return u, tokenRefusal("%s is for %q, which does not cover %q; correct the name, or make a token for it", u.id, grant.GetName(), claim.Name)
	}
	u.redemption = v.Redemption(u.id, u.holder)
	return u, nil
}

// checkOpen says why the token can admit no key now. taken means that the name has had its key of this kind.
func (u hostUse) checkOpen(v *state.View, taken bool, now time.Time) error {
	s := tokenState(v, u.token, now)
	switch {
	case taken, u.firstKeyWithdrawn(v):
		s = pb.TokenState_TOKEN_STATE_SPENT
	case s == pb.TokenState_TOKEN_STATE_SPENT && u.redemption != nil && now.After(u.token.GetExpires().AsTime()):
		s = pb.TokenState_TOKEN_STATE_EXPIRED
	case s == pb.TokenState_TOKEN_STATE_USABLE, s == pb.TokenState_TOKEN_STATE_SPENT && u.redemption != nil:
		return nil
	}
	return tokenRefusal("%s %s", u.id, whyUnusable(u.token, s))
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
	if err := a.db.View(ctx, func(v *state.View) error {
		_, err := a.admitHost(v, request)
		return err
	}); errors.Is(err, errRepeat) {
		// The first attempt may have failed between revoking the old holder and the CRL.
		return cmp.Or(a.refreshCRLs(ctx), err)
	} else if err != nil {
		return err
	}
	d, err := a.draftHost(request.Subject, a.lifetime(request.Request, 0))
	if err != nil {
		return err
	}
	if _, err := a.change(ctx, c, func(tx *state.Tx) error {
		use, err := a.admitHost(&tx.View, request)
		if err != nil {
			return err
		}
		if use.token.GetReplace() {
			revokeAll(tx, pb.Role_ROLE_AGENT, request.Name, reasonSuperseded)
		}
		// A stranger's waiting request must not keep the token's holder out.
		if host := tx.Host(request.Name); host.GetRequest() != nil && !holdsKey(host, request.Request) {
			tx.Log(hostEvent(pb.Action_ACTION_REJECTED, host, "another key came with a token"))
		}
		request.recordSigned(tx, d, use.detail())
		tx.PutRedemption(use.id, use.holder, &pb.Redemption{Certificate: d.cert.Raw, SaltIdentity: use.redemption.GetSaltIdentity()})
		return nil
	}); err != nil {
		return err
	}
	return a.refreshCRLs(ctx)
}

func (a *Authority) admitHost(v *state.View, request submission) (hostUse, error) {
	use, err := findHostUse(v, pb.Kind_KIND_PUPPET, request.claim, request.proof)
	if err != nil {
		return use, err
	}
	host, taken := v.Host(request.Name), use.redemption.GetCertificate() != nil
	if state.HostState(host) == pb.State_STATE_SIGNED && holdsKey(host, request.Request) && (taken || !use.token.GetReplace()) {
		return use, checkFree(host, request.Request)
	}
	if err := use.checkOpen(v, taken, a.now()); err != nil {
		return use, err
	}
	if host.GetCertificate() != nil && !use.token.GetReplace() {
		return use, use.needsReplace(request.Name)
	}
	return use, a.checkTokenSubject(v, use, request.Subject)
}

// checkTokenSubject keeps a certificate to what the token names.
func (a *Authority) checkTokenSubject(v *state.View, use hostUse, s ca.Subject) error {
	grant := use.token.GetGrant()
	for _, name := range ca.SortAltNames(s.AltNames.Besides(s.Name).Plain()).Plain() {
		if !slices.Contains(grant.GetAltNames(), name) {
			return tokenRefusal("%s does not allow the alt name %q; make one with --alt-name", use.id, name)
		}
	}
	limited := len(grant.GetPatterns()) > 0
	if err := (ca.Policy{AltNames: true, AuthorizationExtensions: a.settings().AllowAuthorizationExtensions && !limited}).Check(s); err != nil {
		return tokenRefusal("%s does not cover this: %v", use.id, err)
	}
	if reserved := a.whyReserved(v, ca.Subject{Name: s.Name}); reserved != "" && (limited || !strings.EqualFold(grant.GetName(), s.Name)) {
		return tokenRefusal("%s does not name it exactly, and %s", use.id, reserved)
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
