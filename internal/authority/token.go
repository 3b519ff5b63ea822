package authority

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/token"
)

const (
	defaultTokenTTL = time.Hour
	maxTokenTTL     = year
)

// CreateToken makes a token, of which the authority keeps only the public half.
func (a *Authority) CreateToken(ctx context.Context, c Caller, r *pb.CreateTokenRequest) (*pb.CreateTokenResponse, error) {
	if err := c.requireFullAdmin(); err != nil {
		return nil, err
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
	if grant.GetSaltMaster() {
		// Made now, so that minions can be given its public half before any master needs it.
		if err := a.ensureMasterSigning(ctx, c); err != nil {
			return nil, err
		}
	}
	secret, err := token.New(ca.KeyHash(a.Trust().Chain.Root()))
	if err != nil {
		return nil, err
	}
	reply := &pb.CreateTokenResponse{Token: secret.Reveal(), Id: token.ID(secret.PublicKey()), Expires: timestamppb.New(a.now().Add(ttl))}
	record := &pb.Token{
		PublicKey: secret.PublicKey(), Grant: grant, Expires: reply.GetExpires(),
		Uses: cmp.Or(r.GetUses(), 1), Replace: r.GetReplace(), CreatedBy: c.grant.GetName(),
	}
	if _, err := a.change(ctx, c, func(tx *state.Tx) error {
		if err := a.checkNameFree(&tx.View, record); err != nil {
			reply.Warning = err.Error()
		}
		tx.PutToken(reply.GetId(), record)
		tx.Log(&pb.Event{Action: pb.Action_ACTION_TOKEN_CREATED, Kind: kindOfRole[grant.GetRole()], Name: grant.GetName(), Detail: describeToken(record)})
		return nil
	}); err != nil {
		return nil, err
	}
	return reply, nil
}

// vetGrant returns a grant in its stored form. Host names are not case-sensitive, so it folds them.
func vetGrant(asked *pb.Grant, uses uint32) (*pb.Grant, error) {
	grant := &pb.Grant{
		Role: asked.GetRole(), Name: strings.ToLower(asked.GetName()),
		AltNames: ca.SortAltNames(asked.GetAltNames()).Plain(), Patterns: asked.GetPatterns(), SaltMaster: asked.GetSaltMaster(),
	}
	name := grant.GetName()
	switch isAdmin := grant.GetRole() == pb.Role_ROLE_ADMIN; {
	case !isAdmin && grant.GetRole() != pb.Role_ROLE_FRONTEND:
		return nil, errors.New("a token is for a frontend or an admin; set --role")
	case isAdmin && len(grant.GetAltNames()) > 0:
		return nil, errors.New("an admin serves no names; leave out --alt-name")
	case isAdmin && grant.GetSaltMaster():
		return nil, errors.New("only a frontend has a Salt master; leave out --salt-master")
	case !isAdmin && len(grant.GetPatterns()) > 0:
		return nil, errors.New("patterns limit an admin; leave out --pattern")
	case !isAdmin && uses > 1:
		return nil, errors.New("a frontend's token names that one frontend; make a token for each")
	case len(grant.GetAltNames())+len(grant.GetPatterns()) > ca.MaxAltNames:
		return nil, fmt.Errorf("a token takes %d alt names or patterns at most", ca.MaxAltNames)
	case slices.ContainsFunc(grant.GetPatterns(), func(p string) bool { return p == "" || len(p) > 255 }):
		return nil, errors.New("a pattern must have 1 to 255 bytes")
	case isAdmin:
		name = strings.Replace(name, "@", ".", 1) // people go by their e-mail address
	}
	if err := ca.CheckName(name); err != nil {
		return nil, err
	}
	for _, name := range grant.GetAltNames() {
		if err := ca.CheckAltName(name); err != nil {
			return nil, err
		}
	}
	return grant, nil
}

func describeToken(t *pb.Token) string {
	text := fmt.Sprintf("token %s, until %s", token.ID(t.GetPublicKey()), t.GetExpires().AsTime().Format(time.RFC3339))
	if t.GetUses() > 1 {
		text += fmt.Sprintf(", for %d uses", t.GetUses())
	}
	if names := t.GetGrant().GetAltNames(); len(names) > 0 {
		text += ", also for " + strings.Join(names, " ")
	}
	if patterns := t.GetGrant().GetPatterns(); len(patterns) > 0 {
		text += ", limited to " + strings.Join(patterns, " ")
	}
	if t.GetGrant().GetSaltMaster() {
		text += ", with one Salt master key to be signed"
	}
	if t.GetReplace() {
		text += ", replacing the holder"
	}
	return text
}

// checkUsable says why a token can admit nobody else, if it cannot.
func checkUsable(v *state.View, t *pb.Token, now time.Time) error {
	var cause string
	switch expires := t.GetExpires().AsTime(); {
	case t.GetRevoked():
		cause = "has been revoked"
	case v.Redemptions(token.ID(t.GetPublicKey())) >= uint64(t.GetUses()):
		cause = "has already been used"
	case now.After(expires):
		cause = "expired at " + expires.Format(time.RFC3339)
	default:
		return nil
	}
	return errkind.Unauthenticated.Errorf("the token %s; make a new one with `fleetpki token create`", cause)
}

func usableTokens(tx *state.Tx, wanted func(*pb.Token) bool) []*pb.Token {
	var usable []*pb.Token
	for _, t := range tx.Tokens() {
		if wanted(t) && checkUsable(&tx.View, t, tx.Now()) == nil {
			usable = append(usable, t)
		}
	}
	return usable
}

func revokeToken(tx *state.Tx, t *pb.Token) {
	id, grant := token.ID(t.GetPublicKey()), t.GetGrant()
	t.Revoked = true
	tx.PutToken(id, t)
	tx.Log(&pb.Event{Action: pb.Action_ACTION_TOKEN_REVOKED, Kind: kindOfRole[grant.GetRole()], Name: grant.GetName(), Detail: "token " + id})
}
