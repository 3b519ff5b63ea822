package authority

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/hierarchy"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

const (
	defaultTokenTTL = time.Hour
	maxTokenTTL     = year
)

// CreateToken makes a token, of which the authority keeps only the public half.
func (a *Authority) CreateToken(ctx context.Context, c Caller, r *pb.CreateTokenRequest) (*pb.CreateTokenResponse, error) {
	if err := mayHandleToken(c, r.GetGrant()); err != nil {
		return nil, err
	}
	if state.HolderRole(r.GetGrant().GetRole()) == pb.Role_ROLE_ADMIN && peerid.IsIdentityAdmin(c.Grant.GetName()) {
		return nil, errkind.Forbidden.Errorf("an admin by identity makes no token for an admin or a viewer, who would outlast it; add an entry under admins in the policy, or make the token on the authority")
	}
	ttl := defaultTokenTTL
	if r.GetTtl() != nil {
		ttl = r.GetTtl().AsDuration()
	}
	if ttl <= 0 || ttl > maxTokenTTL {
		return nil, errkind.Invalid.Errorf("a token must last more than nothing and a year at most; change --ttl")
	}
	grant, err := vetGrant(r.GetGrant(), r.GetUses())
	if err != nil {
		return nil, errkind.Invalid.Wrap(err)
	}
	if kind := r.GetKind(); kind != pb.Kind_KIND_UNSPECIFIED && !slices.Contains(admission.TokenKinds(&pb.Token{Grant: grant}), kind) {
		return nil, errkind.Invalid.Errorf("--kind limits an agent's token to puppet or salt; leave it out for other roles")
	}
	if err := checkTerms(r); err != nil {
		return nil, errkind.Invalid.Wrap(err)
	}
	if grant.GetRole() == pb.Role_ROLE_AGENT {
		// One glob can match the text of another that is wider, so the limit is checked again on use.
		grant.Patterns, grant.Extensions = c.Grant.GetPatterns(), c.Grant.GetExtensions()
	}
	if grant.GetSaltMaster() {
		// Made now, so that minions can be given its public half before any master needs it.
		if err := a.masters.EnsureSigning(ctx, c); err != nil {
			return nil, err
		}
	}
	secret, err := token.New(a.Trust().Pin())
	if err != nil {
		return nil, err
	}
	reply := &pb.CreateTokenResponse{Token: secret.Reveal(), Id: token.ID(secret.PublicKey()), Expires: timestamppb.New(a.now().Add(ttl)), Kind: r.GetKind(), TermsKept: true}
	record := &pb.Token{
		PublicKey: secret.PublicKey(), Grant: grant, Created: timestamppb.New(a.now()), Expires: reply.GetExpires(),
		Uses: cmp.Or(r.GetUses(), 1), Replace: r.GetReplace(), CreatedBy: c.Grant.GetName(), CreatorSerial: c.Peer.Issuance.GetSerial(), Kind: r.GetKind(),
		Extensions: r.GetExtensions(), Terms: r.GetTerms(),
	}
	names := append([]string{grant.GetName()}, grant.GetAltNames()...)
	if isPool(grant) {
		// A glob reserves no name: each is a frontend's from its join.
		names, record.Terms = grant.GetAltNames(), &pb.Terms{CertTtl: cmp.Or(r.GetTerms().GetCertTtl(), durationpb.New(defaultPoolTTL))}
	}
	if _, err := a.commit.Change(ctx, c, func(tx *state.Tx) error {
		if err := a.checkNameFree(&tx.View, record); err != nil {
			reply.Warning = err.Error()
		} else if grant.GetRole() == pb.Role_ROLE_FRONTEND {
			reply.Warning = hierarchy.NamesLeftOut(a.Trust(), names)
		}
		if grant.GetRole() != pb.Role_ROLE_AGENT {
			for _, name := range names {
				tx.Reserve(name, record.GetExpires().AsTime())
			}
		} else if reply.Warning, err = a.gate.CheckToken(&tx.View, c, record); err != nil {
			return err
		}
		tx.PutToken(reply.GetId(), record)
		tx.Log(&pb.Event{Action: pb.Action_ACTION_TOKEN_CREATED, Kind: admission.TokenKinds(record)[0], Name: grant.GetName(), Detail: describeToken(record)})
		return nil
	}); err != nil {
		return nil, err
	}
	return reply, nil
}

// checkTerms refuses what a token would have no use for.
func checkTerms(r *pb.CreateTokenRequest) error {
	terms := r.GetTerms()
	switch {
	case isPool(r.GetGrant()):
		return checkPoolTerms(r)
	case r.GetGrant().GetRole() != pb.Role_ROLE_AGENT && (terms != nil || len(r.GetExtensions()) > 0):
		return errors.New("--cert-ttl, --retire-after and extensions to write are for an agent's token; a frontend's takes --cert-ttl if its --name is a glob")
	case r.GetKind() == pb.Kind_KIND_SALT && len(r.GetGrant().GetAltNames()) > 0:
		return errors.New("a Salt key has no alt names; leave out --alt-name")
	case r.GetKind() == pb.Kind_KIND_SALT && (terms.GetCertTtl() != nil || len(r.GetExtensions()) > 0):
		return errors.New("a Salt key has no extensions and no end; leave out --extension and --cert-ttl")
	case terms.GetPolicyRule() != "" || terms.GetCertTtl().AsDuration() < 0 || terms.GetRetireAfter().AsDuration() < 0:
		return errors.New("a token's terms are a positive cert_ttl and retire_after")
	}
	return nil
}

func describeToken(t *pb.Token) string {
	text := fmt.Sprintf("token %s, until %s", token.ID(t.GetPublicKey()), t.GetExpires().AsTime().Format(time.RFC3339))
	if t.GetUses() > 1 {
		text += fmt.Sprintf(", for %d uses", t.GetUses())
	}
	if t.GetKind() != pb.Kind_KIND_UNSPECIFIED {
		text += ", only for " + display.Word(t.GetKind())
	}
	if names := t.GetGrant().GetAltNames(); len(names) > 0 {
		text += ", also for " + strings.Join(names, " ")
	}
	if patterns := t.GetGrant().GetPatterns(); len(patterns) > 0 {
		text += ", limited to " + strings.Join(patterns, " ")
	}
	for _, name := range slices.Sorted(maps.Keys(t.GetExtensions())) {
		text += fmt.Sprintf(", writing %s=%q", name, t.GetExtensions()[name])
	}
	for _, e := range t.GetGrant().GetExtensions() {
		text += fmt.Sprintf(", entitled to %s=%q", e.GetName(), e.GetValues())
	}
	if ttl := t.GetTerms().GetCertTtl(); ttl != nil {
		text += fmt.Sprintf(", for certificates of %s", ttl.AsDuration())
	}
	if silence := t.GetTerms().GetRetireAfter(); silence != nil {
		text += fmt.Sprintf(", retiring after %s", silence.AsDuration())
	}
	if t.GetGrant().GetSaltMaster() {
		text += ", with one Salt master key to be signed"
	}
	if t.GetReplace() {
		text += ", replacing the holder"
	}
	return text
}

// unspentTokens includes those that have expired, which a corrected clock would bring back.
func unspentTokens(tx *state.Tx, wanted func(*pb.Token) bool) []*pb.Token {
	var unspent []*pb.Token
	for _, t := range tx.Tokens("") {
		// A host's spent token may still admit its other key.
		halfSpent := t.GetGrant().GetRole() == pb.Role_ROLE_AGENT && !t.GetRevoked()
		if wanted(t) && (halfSpent || admission.CheckUsable(&tx.View, t, time.Time{}) == nil) {
			unspent = append(unspent, t)
		}
	}
	return unspent
}

func revokeToken(tx *state.Tx, t *pb.Token) {
	id, grant := token.ID(t.GetPublicKey()), t.GetGrant()
	t.Revoked = true
	tx.PutToken(id, t)
	tx.Log(&pb.Event{Action: pb.Action_ACTION_TOKEN_REVOKED, Kind: admission.TokenKinds(t)[0], Name: grant.GetName(), Detail: "token " + id})
}

// Tokens sends the caller's tokens a page at a time: all, or only those that can still admit someone.
func (a *Authority) Tokens(ctx context.Context, c Caller, all bool, send func([]*pb.TokenInfo) error) error {
	if err := c.Require(pb.Role_ROLE_ADMIN); err != nil {
		return err
	}
	for after := ""; ; {
		page, err := state.Read(ctx, a.db, func(v *state.View) (page []*pb.TokenInfo) {
			for _, t := range v.Tokens(after) {
				if page = append(page, a.tokenInfo(v, t)); len(page) == listPage {
					break
				}
			}
			return page
		})
		if err != nil || len(page) == 0 {
			return err
		}
		after = page[len(page)-1].GetId()
		page = slices.DeleteFunc(page, func(t *pb.TokenInfo) bool {
			return mayHandleToken(c, t.GetGrant()) != nil || !all && t.GetState() != pb.TokenState_TOKEN_STATE_USABLE
		})
		if err := send(page); err != nil {
			return err
		}
	}
}

// RevokeToken withdraws a token. What it has already admitted stays.
func (a *Authority) RevokeToken(ctx context.Context, c Caller, id string) (*pb.RevokeTokenResponse, error) {
	if err := c.Require(pb.Role_ROLE_ADMIN); err != nil {
		return nil, err
	}
	reply := &pb.RevokeTokenResponse{}
	_, err := a.commit.Change(ctx, c, func(tx *state.Tx) error {
		t := tx.Token(strings.ToLower(commit.Clip(id, 64)))
		if t == nil || mayHandleToken(c, t.GetGrant()) != nil {
			// Not quoted: it may be a token that was pasted in its place.
			return errkind.NotFound.Errorf("no token has this id; `fleetpki token list --all` shows the ids")
		}
		if reply.Changed = !t.GetRevoked(); reply.GetChanged() {
			revokeToken(tx, t)
		}
		reply.Token = a.tokenInfo(&tx.View, t)
		return nil
	})
	return reply, err
}

func (a *Authority) tokenInfo(v *state.View, t *pb.Token) *pb.TokenInfo {
	id := token.ID(t.GetPublicKey())
	info := &pb.TokenInfo{
		Id: id, Grant: t.GetGrant(), State: admission.TokenState(v, t, a.now()), Expires: t.GetExpires(),
		Uses: t.GetUses(), Used: v.Redemptions(id), Replace: t.GetReplace(), CreatedBy: t.GetCreatedBy(),
		Admits: admission.StillAdmits(v, t, a.now()), Extensions: t.GetExtensions(), Terms: t.GetTerms(),
	}
	if len(info.GetAdmits()) > 0 {
		info.State = pb.TokenState_TOKEN_STATE_USABLE
	}
	return info
}

// errLocalReserved keeps the log's "admin:local" true, and lets each admin be revoked alone.
var errLocalReserved = errors.New("the admin name " + localAdmin + " is reserved for whoever can read the data directory; make a token with another --name")

// mayHandleToken lets a limited admin make, see and revoke tokens for its own hosts only.
func mayHandleToken(c Caller, grant *pb.Grant) error {
	if grant.GetRole() != pb.Role_ROLE_AGENT {
		return c.RequireFullAdmin()
	}
	if err := c.Require(pb.Role_ROLE_ADMIN); err != nil {
		return err
	}
	return c.RequireNames(append(ca.SortAltNames(grant.GetAltNames()).Plain(), grant.GetName())...)
}

// vetGrant returns a grant in its stored form. Host names are not case-sensitive,
// so it folds them, but not an agent's, which may be a Salt id.
func vetGrant(asked *pb.Grant, uses uint32) (*pb.Grant, error) {
	grant := &pb.Grant{
		Role: asked.GetRole(), Name: strings.ToLower(asked.GetName()),
		AltNames: ca.SortAltNames(asked.GetAltNames()).Plain(), Patterns: asked.GetPatterns(), SaltMaster: asked.GetSaltMaster(),
	}
	for _, entitled := range asked.GetExtensions() {
		e, err := ca.NewExtension(entitled.GetName(), strings.Join(entitled.GetValues(), " "))
		if err != nil {
			return nil, err
		}
		grant.Extensions = append(grant.Extensions, &pb.Entitlement{Name: e.Name(), Values: entitled.GetValues()})
	}
	if err := checkGrantOptions(grant); err != nil {
		return nil, err
	}
	switch name := grant.GetName(); grant.GetRole() {
	case pb.Role_ROLE_AGENT:
		grant.Name = asked.GetName()
		if uses > 1 && !glob.IsPattern(name) {
			return nil, errors.New("one use admits a name to both Puppet and Salt; for several hosts, give --name a glob")
		}
		return grant, keystore.CheckID(grant.GetName())
	case pb.Role_ROLE_FRONTEND:
		if isPool(grant) {
			return grant, checkPoolPattern(name)
		}
		if uses > 1 {
			return nil, errors.New("a frontend's token names that one frontend; make a token for each, or for a pool give --name a glob")
		}
		return grant, ca.CheckName(name)
	case pb.Role_ROLE_ADMIN, pb.Role_ROLE_VIEWER:
		if name == localAdmin {
			return nil, errLocalReserved
		}
		return grant, ca.CheckName(strings.Replace(name, "@", ".", 1)) // people go by their e-mail address
	default:
		return nil, errors.New("a token is for an agent, a frontend, an admin or a viewer; set --role")
	}
}

func checkGrantOptions(grant *pb.Grant) error {
	switch role := state.HolderRole(grant.GetRole()); {
	case grant.GetRole() == pb.Role_ROLE_VIEWER && len(grant.GetExtensions()) > 0:
		return errors.New("a viewer grants nothing; leave out --extension")
	case role == pb.Role_ROLE_ADMIN && len(grant.GetAltNames()) > 0:
		return errors.New("an admin serves no names; leave out --alt-name")
	case role != pb.Role_ROLE_FRONTEND && grant.GetSaltMaster():
		return errors.New("only a frontend has a Salt master; leave out --salt-master")
	case role != pb.Role_ROLE_ADMIN && len(grant.GetPatterns()) > 0:
		return errors.New("patterns limit an admin; leave out --pattern")
	case len(grant.GetExtensions()) > 0 && len(grant.GetPatterns()) == 0:
		return errors.New("only a limited admin is entitled to some values of an extension, since one without limits has all; add --pattern, such as '*'")
	case len(grant.GetAltNames())+len(grant.GetPatterns())+len(grant.GetExtensions()) > ca.MaxAltNames:
		return fmt.Errorf("a token takes %d alt names or patterns at most", ca.MaxAltNames)
	case slices.ContainsFunc(grant.GetPatterns(), func(p string) bool { return p == "" || len(p) > 255 }):
		return errors.New("a pattern must have 1 to 255 bytes")
	}
	for _, name := range grant.GetAltNames() {
		if err := ca.CheckAltName(name); err != nil {
			return err
		}
	}
	return nil
}
