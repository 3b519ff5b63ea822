package admission

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Token is a host's proof that it holds an agent's token. One use of the token admits
// one name, with a key of each kind that the token is for.
type Token struct {
	key []byte
	// proved says that the token's holder signed this very name and key.
	proved bool
}

// VerifyToken checks the signature of a proof, which is too slow for the write lock.
func VerifyToken(claim token.Claim, proof *pb.TokenProof) Token {
	return Token{key: proof.GetTokenKey(), proved: claim.ProvedBy(proof)}
}

// tokenRefusal is a Conflict, since Unauthenticated would read as a fault of the frontend that forwards it.
func tokenRefusal(format string, args ...any) error {
	return rpc.TokenRefused.Wrap(errkind.Conflict.Errorf("the token %s", fmt.Sprintf(format, args...)))
}

func (f Token) grant(v *state.View, x Context, c Candidate) (grant, error) {
	u, err := f.find(v, c)
	if err != nil {
		return grant{}, err
	}
	name, granted := c.subject.Name, u.token.GetGrant()
	// A host that asks again is told what it has, even if the token has run out since.
	host := v.Host(name)
	if c.kind == pb.Kind_KIND_SALT && state.AcceptedKey(v.Minion(name)).GetIdentity() == c.identity {
		return grant{unchanged: true}, nil
	}
	if c.kind == pb.Kind_KIND_PUPPET && state.HostState(host) == pb.State_STATE_SIGNED && c.isKeyOf(host) && (u.taken(c.kind) || !u.token.GetReplace()) {
		return grant{}, c.checkFree(v, x.Earliest)
	}
	closed := u.open(v, c.kind, x.Now)
	// The machine may hold the token, and whoever made that did not know of the revocation.
	if (closed == nil || TokenState(v, u.token, x.Now) == pb.TokenState_TOKEN_STATE_USABLE) && revokedSince(v, name, u.token.GetCreated().AsTime(), x.Earliest) {
		return grant{}, tokenRefusal("%s was made before %q was revoked, so it cannot bring that host back; make a new one with --replace, or clean the name", u.id, name)
	} else if closed != nil {
		return grant{}, closed
	}
	g := grant{
		rule: ruleToken, detail: "with token " + u.id + " from " + u.token.GetCreatedBy(), by: u.maker(), subject: c.subject,
		allows: ca.Policy{AltNames: true, AuthorizationExtensions: x.AllowAuthorizationExtensions},
		// An alt name of the token's is not a certname: a glob's holder must not choose to be that host.
		onPurpose: slices.DeleteFunc(slices.Clone(granted.GetAltNames()), func(alt string) bool { return alt == name }),
		// Anyone can leave a request under a name, and that must not keep the token's holder out.
		displaces: true, replaces: u.token.GetReplace(),
		explain: u.explain(name),
		spend:   func(tx *state.Tx, cert *x509.Certificate) { u.spend(tx, c, cert) },
	}
	written, err := ReadExtensions(u.token.GetExtensions())
	if err != nil {
		return g, err
	}
	g.write(written)
	g.terms = u.token.GetTerms()
	if strings.EqualFold(granted.GetName(), name) {
		g.onPurpose = append(g.onPurpose, name)
	}
	// An end date holds for the machine that was given it, and against a token that is older than that decision.
	if c.kind == pb.Kind_KIND_PUPPET && g.replaces && (c.isKeyOf(host) || host.GetSince().AsTime().After(u.token.GetCreated().AsTime())) {
		if until := v.ServedIssuance(host).GetGrantedUntil(); until != nil {
			g.until = until.AsTime()
		}
	}
	if c.kind == pb.Kind_KIND_PUPPET && g.replaces && host.GetRequest() == nil && c.isKeyOf(host) {
		if err := g.keepSubject(v, host); err != nil {
			return g, err
		}
	}
	for _, alt := range g.added().AltNames.Besides(name).Plain() {
		if !slices.Contains(granted.GetAltNames(), alt) {
			return g, tokenRefusal("%s does not allow the alt name %q; make one with --alt-name", u.id, alt)
		}
	}
	return g, nil
}

// keepSubject is for a host that is replaced by itself. It has kept its key, so it is the same machine,
// and its catalog depends on its extensions and alt names. It keeps those, although the
// csr_attributes.yaml that once asked for them is often long gone.
func (g *grant) keepSubject(v *state.View, host *pb.Host) error {
	cert, err := x509.ParseCertificate(host.GetCertificate())
	if err != nil {
		return err
	}
	// These refusals lack the code of a refused token, after which bootstrap would exit 0 with the old certificate.
	g.explain = func(cause error) error {
		if errkind.CodeOf(cause) == CompromisedKey || errkind.Of(cause) == errkind.Forbidden {
			return errkind.Conflict.Wrap(cause)
		}
		return NotGranted.Wrap(errkind.Conflict.Errorf("%s keeps its key, so it must keep its extensions and alt names, but %w; "+
			"to enrol it with only what it asks for, run `fleetpki clean --kind puppet %[1]s` and try again", host.GetName(), cause))
	}
	asked := g.subject
	had, _ := nextSubject(v, cert)
	for _, extension := range without(asked.Extensions, slices.Concat(had.Extensions, g.written)) {
		if len(overwrite(had.Extensions, extension)) == len(had.Extensions) {
			return errors.New("it asks for another value of " + extension.Name())
		}
	}
	g.subject.AltNames, g.subject.Extensions = had.AltNames, overwrite(had.Extensions, asked.Extensions...)
	if len(asked.AltNames.Plain()) > 0 {
		g.subject.AltNames = ca.SortAltNames(slices.Concat(had.AltNames.Plain(), asked.AltNames.Plain()))
	}
	// What a revocation took away, and what a limited admin hands on, is granted afresh.
	if !host.GetRevoked() && !g.by.Limited() {
		g.kept = ca.Subject{AltNames: had.AltNames, Extensions: had.Extensions}
	} else if had.HasCLIAuth() {
		return errors.New("this token cannot grant pp_cli_auth")
	}
	return nil
}

// use is one name's use of an agent's token.
type use struct {
	// holder is the name in lower case, which makes one machine of a certname and a Salt id.
	id, holder string
	token      *pb.Token
	// redemption is nil if this use has admitted no key yet.
	redemption *pb.Redemption
}

// find returns the use that a candidate would make of its token, or why the token is not for it.
func (f Token) find(v *state.View, c Candidate) (*use, error) {
	name := c.subject.Name
	u := &use{id: token.ID(f.key), holder: strings.ToLower(name)}
	if u.token = v.Token(u.id); !f.proved || !bytes.Equal(u.token.GetPublicKey(), f.key) {
		return nil, tokenRefusal("is mistyped, or is not from this authority%s; copy the whole line that `fleetpki token create --role agent` prints", VoidedTokens(v))
	}
	granted := u.token.GetGrant()
	pattern := granted.GetName()
	if c.kind == pb.Kind_KIND_PUPPET {
		pattern = strings.ToLower(pattern)
	}
	switch {
	case granted.GetRole() != pb.Role_ROLE_AGENT:
		return nil, tokenRefusal("%s is for the role %s; make one with `fleetpki token create --role agent`", u.id, display.Word(granted.GetRole()))
	case !slices.Contains(TokenKinds(u.token), c.kind):
		return nil, tokenRefusal("%s is limited to %s; make one with `fleetpki token create --role agent --kind %s`", u.id, display.Word(u.token.GetKind()), display.Word(c.kind))
	case name != pattern && !glob.Match(pattern, name), !u.maker().Covers(name):
		return nil, tokenRefusal("%s is for %q, which does not cover %q; correct the name, or make a token for it", u.id, granted.GetName(), name)
	}
	u.redemption = v.Redemption(u.id, u.holder)
	return u, nil
}

// maker returns the admin that made the token, whose limits the token has.
func (u *use) maker() commit.Caller {
	return commit.Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: u.token.GetCreatedBy(), Patterns: u.token.GetGrant().GetPatterns(), Extensions: u.token.GetGrant().GetExtensions()}}
}

// open says why the token cannot admit this name's key of a kind now. If the name has been
// cleaned since its last use, that use is over, and open begins another.
func (u *use) open(v *state.View, kind pb.Kind, now time.Time) error {
	s := TokenState(v, u.token, now)
	if u.redemption != nil {
		// The use is judged by its key of this kind, or if it has none yet, by its other key.
		judged := kind
		if !u.taken(kind) {
			judged = otherKind[kind]
		}
		switch holds, cleaned := u.standing(v, judged); {
		case cleaned:
			u.redemption = nil
		case judged == kind || !holds:
			s = pb.TokenState_TOKEN_STATE_SPENT
		case s == pb.TokenState_TOKEN_STATE_SPENT && now.After(u.token.GetExpires().AsTime()):
			s = pb.TokenState_TOKEN_STATE_EXPIRED
		case s == pb.TokenState_TOKEN_STATE_SPENT:
			return nil // The last use still has its other key to admit.
		}
	}
	if s != pb.TokenState_TOKEN_STATE_USABLE {
		return tokenRefusal("%s %s", u.id, whyUnusable(u.token, s))
	}
	return nil
}

var otherKind = map[pb.Kind]pb.Kind{pb.Kind_KIND_PUPPET: pb.Kind_KIND_SALT, pb.Kind_KIND_SALT: pb.Kind_KIND_PUPPET}

// taken reports whether the use has admitted its key of a kind.
func (u *use) taken(kind pb.Kind) bool {
	if kind == pb.Kind_KIND_PUPPET {
		return u.redemption.GetCertificate() != nil
	}
	return u.redemption.GetSaltIdentity() != ""
}

// standing tells what became of the key of a kind that the use admitted: it still
// holds the name, or the name was cleaned. If neither, it was revoked or replaced.
func (u *use) standing(v *state.View, kind pb.Kind) (holds, cleaned bool) {
	if kind == pb.Kind_KIND_SALT {
		minion := v.Minion(cmp.Or(u.redemption.GetSaltId(), u.holder))
		return state.AcceptedKey(minion).GetIdentity() == u.redemption.GetSaltIdentity(), !holdsID(minion)
	}
	host := v.Host(u.holder)
	first, err := x509.ParseCertificate(u.redemption.GetCertificate())
	return err == nil && state.HostState(host) == pb.State_STATE_SIGNED && Host(ca.SubjectOf(first)).isKeyOf(host), host.GetCertificate() == nil
}

// explain makes a refusal of the token out of a failed invariant.
func (u *use) explain(name string) func(error) error {
	return func(cause error) error {
		switch errkind.CodeOf(cause) {
		case CompromisedKey, rpc.TokenRefused:
			return cause
		case NameTaken, rpc.Repeat:
			return tokenRefusal("%s cannot take %q from the key that has or had it; if the host was rebuilt, make the token with --replace", u.id, name)
		default:
			return tokenRefusal("%s does not cover this: %v", u.id, cause)
		}
	}
}

func (u *use) spend(tx *state.Tx, c Candidate, cert *x509.Certificate) {
	r := u.redemption
	if r == nil {
		r = &pb.Redemption{}
		tx.EndRedemption(u.id, u.holder)
	}
	if cert != nil {
		r.Certificate = cert.Raw
	} else {
		r.SaltId, r.SaltIdentity = c.subject.Name, c.identity
	}
	tx.PutRedemption(u.id, u.holder, r)
}

// TokenKinds returns the kinds that a token was made for.
func TokenKinds(t *pb.Token) []pb.Kind {
	if role := t.GetGrant().GetRole(); role != pb.Role_ROLE_AGENT || t.GetKind() != pb.Kind_KIND_UNSPECIFIED {
		return []pb.Kind{cmp.Or(t.GetKind(), state.KindOfRole[role])}
	}
	return []pb.Kind{pb.Kind_KIND_PUPPET, pb.Kind_KIND_SALT}
}

// StillAdmits returns the kinds of key that a token can admit now, by the check that admits them.
func StillAdmits(v *state.View, t *pb.Token, now time.Time) []pb.Kind {
	switch s := TokenState(v, t, now); {
	case s == pb.TokenState_TOKEN_STATE_USABLE:
		return TokenKinds(t)
	case s != pb.TokenState_TOKEN_STATE_SPENT, t.GetGrant().GetRole() != pb.Role_ROLE_AGENT, now.After(t.GetExpires().AsTime()):
		return nil
	}
	id := token.ID(t.GetPublicKey())
	holders := v.Redeemers(id)
	return slices.DeleteFunc(TokenKinds(t), func(kind pb.Kind) bool {
		return !slices.ContainsFunc(holders, func(holder string) bool {
			u := use{id: id, holder: holder, token: t, redemption: v.Redemption(id, holder)}
			return u.open(v, kind, now) == nil && !revokedSince(v, holder, t.GetCreated().AsTime(), now)
		})
	})
}

// TokenState says whether a token can admit another holder.
func TokenState(v *state.View, t *pb.Token, now time.Time) pb.TokenState {
	switch {
	case t.GetRevoked():
		return pb.TokenState_TOKEN_STATE_REVOKED
	case v.Redemptions(token.ID(t.GetPublicKey())) >= uint64(t.GetUses()):
		return pb.TokenState_TOKEN_STATE_SPENT
	case now.After(t.GetExpires().AsTime()):
		return pb.TokenState_TOKEN_STATE_EXPIRED
	default:
		return pb.TokenState_TOKEN_STATE_USABLE
	}
}

// whyUnusable completes "the token ...", for a state that is not usable.
func whyUnusable(t *pb.Token, s pb.TokenState) string {
	cause := "expired at " + t.GetExpires().AsTime().Format(time.RFC3339)
	switch s {
	case pb.TokenState_TOKEN_STATE_REVOKED:
		cause = "has been revoked"
	case pb.TokenState_TOKEN_STATE_SPENT:
		cause = "has already been used"
	}
	return cause + "; make a new one with `fleetpki token create`"
}

// CheckUsable says why a token can admit nobody else, if it cannot.
func CheckUsable(v *state.View, t *pb.Token, now time.Time) error {
	if s := TokenState(v, t, now); s != pb.TokenState_TOKEN_STATE_USABLE {
		return errkind.Unauthenticated.Errorf("the token %s", whyUnusable(t, s))
	}
	return nil
}

// VoidedTokens is a clause for the refusal of a token that is not on record, or empty if there was no restore.
func VoidedTokens(v *state.View) string {
	if v.Epoch() == nil {
		return ""
	}
	return fmt.Sprintf(" (the authority was restored from a backup at %s, which voided every earlier token, so a new one is needed)", v.Epoch().GetBegan().AsTime().Format(time.RFC3339))
}

// CheckToken fails if the maker of an agent's token may not grant its extensions. It warns of a reserved name, which the token will not get for Puppet.
func (g *Gate) CheckToken(v *state.View, maker commit.Caller, t *pb.Token) (warning string, err error) {
	x, err := g.context(v)
	if err != nil {
		return "", err
	}
	written, err := ReadExtensions(t.GetExtensions())
	if err != nil {
		return "", err
	}
	subject := ca.Subject{Name: strings.ToLower(t.GetGrant().GetName()), AltNames: ca.SortAltNames(t.GetGrant().GetAltNames())}
	would := grant{rule: ruleToken, by: maker, subject: subject, onPurpose: Names(subject)}
	would.write(written)
	if maker.Limited() && slices.ContainsFunc(written, ca.Extension.IsAuthorization) {
		return "", maker.RequireFullAdmin()
	}
	if reserved := would.checkReserved(v, x); reserved != nil {
		warning = reserved.Error()
	}
	return warning, would.checkProtected(x)
}
