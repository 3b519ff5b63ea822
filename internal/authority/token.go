package authority

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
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
	if err := c.mayHandleToken(r.GetGrant()); err != nil {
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
	if grant.GetRole() == pb.Role_ROLE_AGENT {
		// One glob can match the text of another that is wider, so the limit is checked again on use.
		grant.Patterns = c.grant.GetPatterns()
	}
	if grant.GetSaltMaster() {
		// Made now, so that minions can be given its public half before any master needs it.
		if err := a.ensureMasterSigning(ctx, c); err != nil {
			return nil, err
		}
	}
	secret, err := token.New(fleetPin(a.Trust()))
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

func tokenState(v *state.View, t *pb.Token, now time.Time) pb.TokenState {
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

// checkUsable says why a token can admit nobody else, if it cannot.
func checkUsable(v *state.View, t *pb.Token, now time.Time) error {
	if s := tokenState(v, t, now); s != pb.TokenState_TOKEN_STATE_USABLE {
		return errkind.Unauthenticated.Errorf("the token %s", whyUnusable(t, s))
	}
	return nil
}

func usableTokens(tx *state.Tx, wanted func(*pb.Token) bool) []*pb.Token {
	var usable []*pb.Token
	for _, t := range tx.Tokens("") {
		// A host's spent token may still admit its other key.
		halfSpent := t.GetGrant().GetRole() == pb.Role_ROLE_AGENT && !t.GetRevoked() && !tx.Now().After(t.GetExpires().AsTime())
		if wanted(t) && (halfSpent || checkUsable(&tx.View, t, tx.Now()) == nil) {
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
