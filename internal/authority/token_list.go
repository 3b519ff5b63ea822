package authority

import (
	"context"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
)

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
		Admits: admission.StillAdmits(v, t, a.now()),
	}
	if len(info.GetAdmits()) > 0 {
		info.State = pb.TokenState_TOKEN_STATE_USABLE
	}
	return info
}
