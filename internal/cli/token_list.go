package cli

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/link/paging"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

type tokenInfoJSON struct {
	ID         string   `json:"id"`
	Role       string   `json:"role"`
	Name       string   `json:"name"`
	State      string   `json:"state"`
	Expires    string   `json:"expires"`
	Uses       uint32   `json:"uses"`
	Used       uint64   `json:"used"`
	AltNames   []string `json:"alt_names"`
	Patterns   []string `json:"patterns"`
	Replace    bool     `json:"replace"`
	SaltMaster bool     `json:"salt_master"`
	CreatedBy  string   `json:"created_by"`
	Admits     []string `json:"admits"`
}

func newTokenInfoJSON(t *pb.TokenInfo) tokenInfoJSON {
	grant := t.GetGrant()
	return tokenInfoJSON{
		ID: t.GetId(), Role: display.Word(grant.GetRole()), Name: grant.GetName(), State: strings.TrimPrefix(display.Word(t.GetState()), "state_"),
		Expires: timeText(t.GetExpires()), Uses: t.GetUses(), Used: t.GetUsed(), AltNames: orEmpty(grant.GetAltNames()),
		Patterns: orEmpty(grant.GetPatterns()), Replace: t.GetReplace(), SaltMaster: grant.GetSaltMaster(), CreatedBy: t.GetCreatedBy(),
		Admits: orEmpty(convert(t.GetAdmits(), func(kind pb.Kind) string { return display.Word(kind) })),
	}
}

func tokenListCommand() *cli.Command {
	return &cli.Command{
		Name:  "list",
		Usage: "list the tokens that can still be used",
		Description: `Examples:
  fleetpki token list
  fleetpki token list --all --json`,
		Flags: []cli.Flag{&cli.BoolFlag{Name: "all", Usage: "also list those that are spent, expired or revoked"}},
		Action: func(c *cli.Context) error {
			return asAdmin(c, func(admin pb.AdminServiceClient) error { return listTokens(c, admin) })
		},
	}
}

func listTokens(c *cli.Context, admin pb.AdminServiceClient) error {
	stream, err := admin.ListTokens(c.Context, &pb.ListTokensRequest{All: c.Bool("all")})
	if err != nil {
		return err
	}
	tokens := []tokenInfoJSON{}
	err = paging.Each(stream, func(page *pb.ListTokensResponse) error {
		tokens = append(tokens, convert(page.GetTokens(), newTokenInfoJSON)...)
		return nil
	})
	switch {
	case err != nil:
		return err
	case c.Bool("json"):
		return printJSON(c, tokens)
	case len(tokens) == 0:
		notef(c, "No token can be used.")
		return nil
	}
	var table display.Table
	table.Row("ID", "ROLE", "NAME", "STATE", "USED", "EXPIRES", "REPLACES", "MADE BY", "ADMITS")
	for _, t := range tokens {
		table.Row(t.ID, t.Role, display.Name(t.Name), t.State, fmt.Sprintf("%d/%d", t.Used, t.Uses), t.Expires, yesNo(t.Replace), display.Name(t.CreatedBy),
			cmp.Or(strings.Join(t.Admits, ","), "-"))
	}
	printf(c, "%s", &table)
	return nil
}

func tokenRevokeCommand() *cli.Command {
	return &cli.Command{
		Name:      "revoke",
		Usage:     "withdraw tokens",
		ArgsUsage: "ID...",
		Description: `What a token has already admitted stays; "fleetpki revoke" ends that.

Examples:
  fleetpki token revoke 3f9c2a7be01d4c55`,
		Action: func(c *cli.Context) error {
			if c.NArg() == 0 {
				return cmdline.Usagef("say which tokens to revoke, by the ids that `fleetpki token list` shows")
			}
			return asAdmin(c, func(admin pb.AdminServiceClient) error { return revokeTokens(c, admin) })
		},
	}
}

func revokeTokens(c *cli.Context, admin pb.AdminServiceClient) error {
	revoked := []tokenInfoJSON{}
	var failures []error
	for i, id := range c.Args().Slice() {
		// Whoever finds a leaked token has the token, not its id.
		if whole, err := token.Parse(id); err == nil {
			id = token.ID(whole.PublicKey())
		}
		reply, err := admin.RevokeToken(c.Context, &pb.RevokeTokenRequest{Id: id})
		if err != nil {
			if failures = append(failures, fmt.Errorf("argument %d: %w", i+1, err)); errkind.Of(err) != errkind.NotFound {
				break
			}
			continue
		}
		t := newTokenInfoJSON(reply.GetToken())
		if revoked = append(revoked, t); !c.Bool("json") {
			printf(c, "revoked token %s for the %s %s, used %d of %d times\n", t.ID, t.Role, display.Name(t.Name), t.Used, t.Uses)
		}
	}
	if c.Bool("json") {
		failures = append(failures, printJSON(c, revoked))
	}
	return errors.Join(failures...)
}
