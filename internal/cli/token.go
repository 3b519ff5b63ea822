package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
)

type tokenJSON struct {
	Token   string `json:"token"`
	ID      string `json:"id"`
	Role    string `json:"role"`
	Name    string `json:"name"`
	Expires string `json:"expires"`
	Uses    uint32 `json:"uses"`
	Warning string `json:"warning,omitempty"`
}

// tokenUses are the commands that spend a token. Only an agent's have a kind.
var tokenUses = []struct {
	role    pb.Role
	kind    pb.Kind
	command string
}{
	{role: pb.Role_ROLE_AGENT, kind: pb.Kind_KIND_PUPPET, command: "bootstrap puppet --server HOST:PORT --ssldir DIR --name NAME"},
	{role: pb.Role_ROLE_AGENT, kind: pb.Kind_KIND_SALT, command: "bootstrap salt --server HOST:PORT --pki-dir DIR --name ID"},
	{role: pb.Role_ROLE_FRONTEND, command: "frontend --authority HOST:PORT"},
	{role: pb.Role_ROLE_ADMIN, command: "login --authority HOST:PORT"},
	{role: pb.Role_ROLE_VIEWER, command: "login --authority HOST:PORT"},
}

func tokenCommand() *cli.Command {
	const description = `A token admits a host, a frontend, an admin or a viewer, and tells it which CA to trust. It
is a secret, and is printed once and alone, so that it can be redirected to a file.
One use of an agent's token admits one name, to both Puppet and Salt unless --kind
limits it to one.

Examples:
  (umask 077; fleetpki token create --role agent --name web1.example.com > token)
  fleetpki token create --role agent --name 'web*.example.com' --uses 50 --ttl 1d
  fleetpki token create --role agent --name db1.example.com --kind puppet --replace
  fleetpki token create --role agent --name 'ci-*' --uses 500 --extension pp_role=ci --cert-ttl 7d --retire-after 2d
  (umask 077; fleetpki token create --role frontend --name master1.example.com --alt-name puppet > token)
  fleetpki token create --role frontend --name 'compiler-*' --alt-name puppet --uses 500 --ttl 90d
  fleetpki token create --role admin --name alice --pattern '*.web.example.com' --ttl 1d
  fleetpki token create --role viewer --name helpdesk`
	return &cli.Command{
		Name:        "token",
		Usage:       "make, list and revoke tokens for hosts, frontends and admins",
		Description: description,
		Subcommands: []*cli.Command{{
			Name:        "create",
			Usage:       "make a token and print it",
			Description: description,
			Flags: []cli.Flag{
				cmdline.ChoiceFlag("role", "", "the holder's `ROLE`", "agent", "frontend", "admin", "viewer"),
				&cli.StringFlag{Name: "name", Usage: "the holder's `NAME`; for a frontend it is what agents dial; a glob admits several agents, or a pool of frontends"},
				cmdline.ChoiceFlag("kind", "", "limit an agent's token to one `KIND`", "puppet", "salt"),
				&cli.StringSliceFlag{Name: "alt-name", Usage: "another `NAME` or address that the holder may be certified for"},
				&cli.StringSliceFlag{Name: "pattern", Usage: "limit an admin or a viewer to the hosts that match `GLOB`"},
				cmdline.Flag("ttl", "1h", "the token expires after `DURATION`", display.ParseDuration),
				cmdline.Flag("uses", "1", "the token works `N` times", parseUses),
				&cli.StringSliceFlag{Name: "extension", Usage: "have the CA write `KEY=VALUE` for an agent, or entitle a limited admin to that value, which may be a glob"},
				cmdline.Flag("cert-ttl", "", "the certificates of an agent, or of a pool's frontends, last `DURATION`; for a pool, 1h by default", display.ParseDuration),
				cmdline.Flag("retire-after", "", "clean an agent that has not been seen for `DURATION`", display.ParseDuration),
				&cli.BoolFlag{Name: "replace", Usage: "when the token is used, revoke whoever holds the name"},
				&cli.BoolFlag{Name: "salt-master", Usage: "let the frontend have its Salt master's key signed, which cannot be undone"},
			},
			Action: createToken,
		}, tokenListCommand(), tokenRevokeCommand()},
	}
}

func parseUses(text string) (uint32, error) {
	uses, err := strconv.ParseUint(text, 10, 32)
	if err != nil || uses == 0 {
		return 0, errors.New("write a whole number, 1 or more")
	}
	return uint32(uses), nil
}

func createToken(c *cli.Context) error {
	grant := &pb.Grant{
		Role:       enumOf[pb.Role](pb.Role_value, "ROLE_", cmdline.Value[string](c, "role")),
		Name:       c.String("name"),
		AltNames:   cmdline.List(c, "alt-name"),
		Patterns:   c.StringSlice("pattern"),
		SaltMaster: c.Bool("salt-master"),
	}
	switch {
	case grant.Role == pb.Role_ROLE_UNSPECIFIED:
		return cmdline.Usagef("say what the token is for, with --role agent, --role frontend, --role admin or --role viewer")
	case grant.Name == "":
		return cmdline.Usagef("say who the token is for, with --name NAME")
	case len(grant.Patterns) > 0 && state.HolderRole(grant.Role) != pb.Role_ROLE_ADMIN:
		return cmdline.Usagef("--pattern limits an admin; an agent's glob goes in --name, and further names in --alt-name")
	}
	request := &pb.CreateTokenRequest{
		Grant:   grant,
		Ttl:     durationpb.New(cmdline.Value[time.Duration](c, "ttl")),
		Uses:    cmdline.Value[uint32](c, "uses"),
		Replace: c.Bool("replace"),
		Kind:    enumOf[pb.Kind](pb.Kind_value, "KIND_", cmdline.Value[string](c, "kind")),
	}
	if err := cmp.Or(addTerms(c, request), keepPrivate(os.Stdout)); err != nil {
		return err
	}
	return asAdmin(c, func(admin pb.AdminServiceClient) error {
		made, err := admin.CreateToken(c.Context, request)
		if err != nil {
			return err
		}
		if made.GetKind() != request.GetKind() {
			return errors.New("the authority is of a release that ignores --kind, so the token is withheld; upgrade the authority")
		}
		if !made.GetTermsKept() && (c.IsSet("extension") || request.GetTerms() != nil) {
			return errors.New("the authority is of a release that ignores --extension, --cert-ttl and --retire-after, so the token is withheld; upgrade the authority")
		}
		return printToken(c, request, made)
	})
}

func addTerms(c *cli.Context, request *pb.CreateTokenRequest) (err error) {
	duration := func(flag string) *durationpb.Duration {
		if d := cmdline.Value[time.Duration](c, flag); d > 0 {
			return durationpb.New(d)
		}
		return nil
	}
	if ttl, silence := duration("cert-ttl"), duration("retire-after"); ttl != nil || silence != nil {
		request.Terms = &pb.Terms{CertTtl: ttl, RetireAfter: silence}
	}
	if request.GetGrant().GetRole() != pb.Role_ROLE_ADMIN {
		request.Extensions, err = extensionFlags(c.StringSlice("extension"))
		return err
	}
	// An admin may be entitled to several values of one extension.
	for _, text := range c.StringSlice("extension") {
		one, err := extensionFlags([]string{text})
		if err != nil {
			return err
		}
		for name, value := range one {
			request.Grant.Extensions = append(request.Grant.Extensions, &pb.Entitlement{Name: name, Values: []string{value}})
		}
	}
	return nil
}

func printToken(c *cli.Context, request *pb.CreateTokenRequest, made *pb.CreateTokenResponse) error {
	grant, expires := request.GetGrant(), timeText(made.GetExpires())
	if made.GetWarning() != "" {
		ui.Notef(c, "warning: %s", made.GetWarning())
	}
	if ui.WantsJSON(c) {
		return ui.JSON(c, tokenJSON{
			Token: made.GetToken(), ID: made.GetId(), Role: display.Word(grant.GetRole()), Name: grant.GetName(),
			Expires: expires, Uses: request.GetUses(), Warning: made.GetWarning(),
		})
	}
	ui.Printf(c, "%s\n", made.GetToken())
	if grant.GetRole() == pb.Role_ROLE_FRONTEND && glob.IsPattern(grant.GetName()) {
		ui.Notef(c, "This is a pool's token. Each join spends a use, also after a restart, so it must be usable for as long as the pool starts frontends.")
	}
	ui.Notef(c, "Token %s admits the %s %s until %s. Save it to a file on that machine, and run there:",
		made.GetId(), display.Word(grant.GetRole()), display.Name(grant.GetName()), expires)
	for _, use := range tokenUses {
		if use.role == grant.GetRole() && (made.GetKind() == pb.Kind_KIND_UNSPECIFIED || made.GetKind() == use.kind) {
			ui.Notef(c, "  fleetpki %s --token-file FILE", use.command)
		}
	}
	return nil
}

type tokenInfoJSON struct {
	ID         string            `json:"id"`
	Role       string            `json:"role"`
	Name       string            `json:"name"`
	State      string            `json:"state"`
	Expires    string            `json:"expires"`
	Uses       uint32            `json:"uses"`
	Used       uint64            `json:"used"`
	AltNames   []string          `json:"alt_names"`
	Patterns   []string          `json:"patterns"`
	Replace    bool              `json:"replace"`
	SaltMaster bool              `json:"salt_master"`
	CreatedBy  string            `json:"created_by"`
	Admits     []string          `json:"admits"`
	Extensions map[string]string `json:"extensions,omitempty"`
	// These two are in seconds.
	CertTTL     int64 `json:"cert_ttl,omitempty"`
	RetireAfter int64 `json:"retire_after,omitempty"`
}

func newTokenInfoJSON(t *pb.TokenInfo) tokenInfoJSON {
	grant := t.GetGrant()
	return tokenInfoJSON{
		ID: t.GetId(), Role: display.Word(grant.GetRole()), Name: grant.GetName(), State: strings.TrimPrefix(display.Word(t.GetState()), "state_"),
		Expires: timeText(t.GetExpires()), Uses: t.GetUses(), Used: t.GetUsed(), AltNames: ui.OrEmpty(grant.GetAltNames()),
		Patterns: ui.OrEmpty(grant.GetPatterns()), Replace: t.GetReplace(), SaltMaster: grant.GetSaltMaster(), CreatedBy: t.GetCreatedBy(),
		Admits:     ui.Map(t.GetAdmits(), func(kind pb.Kind) string { return display.Word(kind) }),
		Extensions: t.GetExtensions(), CertTTL: t.GetTerms().GetCertTtl().GetSeconds(), RetireAfter: t.GetTerms().GetRetireAfter().GetSeconds(),
	}
}

func tokenListCommand() *cli.Command {
	return &cli.Command{
		Name:  "list",
		Usage: "list the tokens that can still be used",
		Description: `Examples:
  fleetpki token list
  fleetpki token list --all --json`,
		Flags:  []cli.Flag{&cli.BoolFlag{Name: "all", Usage: "also list those that are spent, expired or revoked"}},
		Action: adminAction(listTokens),
	}
}

func listTokens(c *cli.Context, admin pb.AdminServiceClient) error {
	stream, err := admin.ListTokens(c.Context, &pb.ListTokensRequest{All: c.Bool("all")})
	if err != nil {
		return err
	}
	var tokens []tokenInfoJSON
	err = rpc.EachPage(stream, func(page *pb.ListTokensResponse) error {
		tokens = append(tokens, ui.Map(page.GetTokens(), newTokenInfoJSON)...)
		return nil
	})
	if err != nil {
		return err
	}
	columns := []string{"ID", "ROLE", "NAME", "STATE", "USED", "EXPIRES", "REPLACES", "MADE BY", "ADMITS"}
	return ui.List(c, tokens, "No token can be used.", columns, func(t tokenInfoJSON) []string {
		return []string{
			t.ID, t.Role, display.Name(t.Name), t.State, fmt.Sprintf("%d/%d", t.Used, t.Uses), t.Expires, yesNo(t.Replace), display.Name(t.CreatedBy),
			cmp.Or(strings.Join(t.Admits, ","), "-"),
		}
	})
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
		revoked = append(revoked, t)
		ui.Printf(c, "revoked token %s for the %s %s, used %d of %d times\n", t.ID, t.Role, display.Name(t.Name), t.Used, t.Uses)
	}
	return errors.Join(append(failures, ui.JSON(c, revoked))...)
}

// keepPrivate closes a regular file that every user can read to all but its owner. The
// shell makes the file for `> token`, and makes it so under the usual umask.
func keepPrivate(file *os.File) error {
	if runtime.GOOS == "windows" {
		return nil
	}
	if info, err := file.Stat(); err == nil && info.Mode().IsRegular() && info.Mode().Perm()&0o007 != 0 {
		if err := file.Chmod(info.Mode().Perm() &^ 0o077); err != nil {
			return fmt.Errorf("every user could read the token in that file: %w; send the output to a file of your own", err)
		}
	}
	return nil
}
