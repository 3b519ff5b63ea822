package authority

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/hierarchy"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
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
	if r.GetKind() == pb.Kind_KIND_SALT && len(grant.GetAltNames()) > 0 {
		return nil, errkind.Invalid.Errorf("a Salt key has no alt names; leave out --alt-name")
	}
	if grant.GetRole() == pb.Role_ROLE_AGENT {
		// One glob can match the text of another that is wider, so the limit is checked again on use.
		grant.Patterns = c.Grant.GetPatterns()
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
	reply := &pb.CreateTokenResponse{Token: secret.Reveal(), Id: token.ID(secret.PublicKey()), Expires: timestamppb.New(a.now().Add(ttl)), Kind: r.GetKind()}
	record := &pb.Token{
		PublicKey: secret.PublicKey(), Grant: grant, Created: timestamppb.New(a.now()), Expires: reply.GetExpires(),
		Uses: cmp.Or(r.GetUses(), 1), Replace: r.GetReplace(), CreatedBy: c.Grant.GetName(), CreatorSerial: c.Peer.Issuance.GetSerial(), Kind: r.GetKind(),
	}
	if _, err := a.commit.Change(ctx, c, func(tx *state.Tx) error {
		if err := a.checkNameFree(&tx.View, record); err != nil {
			reply.Warning = err.Error()
		} else if grant.GetRole() == pb.Role_ROLE_FRONTEND {
			reply.Warning = hierarchy.NamesLeftOut(a.Trust(), append([]string{grant.GetName()}, grant.GetAltNames()...))
		}
		tx.PutToken(reply.GetId(), record)
		tx.Log(&pb.Event{Action: pb.Action_ACTION_TOKEN_CREATED, Kind: admission.TokenKinds(record)[0], Name: grant.GetName(), Detail: describeToken(record)})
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
	if t.GetKind() != pb.Kind_KIND_UNSPECIFIED {
		text += ", only for " + display.Word(t.GetKind())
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
