package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/rogpeppe/go-internal/diff"
	"github.com/urfave/cli/v2"
	"google.golang.org/grpc"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/policy"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
)

type policyJSON struct {
	Text string `json:"text"`
}

type policyCheckJSON struct {
	Valid bool `json:"valid"`
	Rules int  `json:"rules"`
}

type policySetJSON struct {
	Changed bool   `json:"changed"`
	DryRun  bool   `json:"dry_run"`
	Diff    string `json:"diff"`
}

type explanationJSON struct {
	Kind       string          `json:"kind"`
	State      string          `json:"state,omitempty"`
	AdmittedBy string          `json:"admitted_by,omitempty"`
	Rule       string          `json:"rule,omitempty"`
	Detail     string          `json:"detail,omitempty"`
	Asked      string          `json:"asked,omitempty"`
	Source     string          `json:"source,omitempty"`
	Identities []string        `json:"identities,omitempty"`
	Claims     json.RawMessage `json:"claims,omitempty"`
	Refusal    string          `json:"refusal,omitempty"`
	Rules      []verdictJSON   `json:"rules"`
}

type verdictJSON struct {
	Rule   string `json:"rule"`
	Fits   bool   `json:"fits"`
	Reason string `json:"reason,omitempty"`
}

type amendJSON struct {
	Name       string            `json:"name"`
	Changed    bool              `json:"changed"`
	Pending    bool              `json:"pending"`
	Extensions map[string]string `json:"extensions"`
	AltNames   []string          `json:"alt_names"`
}

func policyCommand() *cli.Command {
	const description = `The policy admits hosts and admins by their identity or their network, and says
which trusted facts the CA writes and protects. It is one YAML file, which is kept
in the store, so that every authority has the same.

Examples:
  fleetpki policy check policy.yaml
  fleetpki policy set policy.yaml
  fleetpki policy show > policy.yaml
  fleetpki policy explain web1.example.com`
	return &cli.Command{
		Name:        "policy",
		Usage:       "show, check, set and explain the rules by which hosts are admitted",
		Description: description,
		Subcommands: []*cli.Command{
			{Name: "show", Usage: "print the policy", Description: description, Action: showPolicy},
			{Name: "check", Usage: "check a policy file, without an authority", ArgsUsage: "FILE", Description: description, Action: checkPolicy},
			{
				Name: "set", Usage: "replace the policy, and show what that changes", ArgsUsage: "FILE", Description: description, Action: setPolicy,
				Flags: []cli.Flag{&cli.BoolFlag{Name: "dry-run", Usage: "show what would change, and change nothing"}},
			},
			{Name: "explain", Usage: "say which rule admitted a host, or why each did not fit", ArgsUsage: "NAME", Description: description, Action: explainHost},
		},
	}
}

func withPolicyService(c *cli.Context, use func(pb.PolicyServiceClient) error) error {
	return connectAsAdmin(c, func(conn grpc.ClientConnInterface) error { return use(pb.NewPolicyServiceClient(conn)) })
}

func showPolicy(c *cli.Context) error {
	return withPolicyService(c, func(service pb.PolicyServiceClient) error {
		reply, err := service.GetPolicy(c.Context, &pb.GetPolicyRequest{})
		if err != nil {
			return err
		}
		if reply.GetText() == "" {
			ui.Notef(c, "No policy has been set, so no rule admits anyone and no extension is protected.")
		}
		return ui.Resultf(c, policyJSON{reply.GetText()}, "%s", reply.GetText())
	})
}

// readPolicy returns the text of the file that the command names, if that is a sound policy.
func readPolicy(c *cli.Context) (string, *policy.Policy, error) {
	if c.NArg() != 1 {
		return "", nil, cmdline.Usagef("give one policy file")
	}
	path := c.Args().First()
	text, err := textfile.ReadUTF8(path, policy.MaxSize)
	if err != nil {
		return "", nil, err
	}
	p, err := policy.Parse(text)
	if err != nil {
		return "", nil, fmt.Errorf("%s: %w", path, err)
	}
	retires := false
	for _, rule := range p.Rules {
		if rule.RetireAfter > 0 && !retires {
			ui.Notef(c, "note: retire_after goes by what authorities and frontends see, so a live host that calls only a server without a frontend would be cleaned")
			retires = true
		}
		if rule.Identity() != "" && !rule.HasClaims() {
			ui.Notef(c, "warning: the rule %s has no claims, so it admits everyone to whom the issuer of %s gives a JWT", rule.Name, rule.Identity())
		}
	}
	return string(text), p, nil
}

func checkPolicy(c *cli.Context) error {
	_, p, err := readPolicy(c)
	if err != nil {
		return err
	}
	return ui.Resultf(c, policyCheckJSON{true, len(p.Rules)}, "%s is a valid policy (%s). No issuer was contacted.\n", display.Text(c.Args().First()), p.Summary())
}

func setPolicy(c *cli.Context) error {
	text, p, err := readPolicy(c)
	if err != nil {
		return err
	}
	return withPolicyService(c, func(service pb.PolicyServiceClient) error {
		reply, err := service.SetPolicy(c.Context, &pb.SetPolicyRequest{Text: text, DryRun: c.Bool("dry-run")})
		if err != nil {
			return err
		}
		result := policySetJSON{DryRun: c.Bool("dry-run"), Diff: string(diff.Diff("stored", []byte(reply.GetPrevious()), c.Args().First(), []byte(text)))}
		ui.Diff(c, result.Diff)
		switch result.Changed = result.Diff != ""; {
		case !result.Changed:
			ui.Notef(c, "The policy is that already.")
		case result.DryRun:
			ui.Notef(c, "Nothing was changed.")
		default:
			ui.Notef(c, "The policy is set (%s). Hosts and admins that are admitted already keep what they have.", p.Summary())
		}
		return ui.JSON(c, result)
	})
}

func explainHost(c *cli.Context) error {
	if c.NArg() != 1 {
		return cmdline.Usagef("give one name")
	}
	return withPolicyService(c, func(service pb.PolicyServiceClient) error {
		reply, err := service.Explain(c.Context, &pb.ExplainRequest{Name: c.Args().First()})
		if err != nil {
			return err
		}
		explanations := ui.Map(reply.GetExplanations(), newExplanationJSON)
		for _, e := range explanations {
			printExplanation(c, e)
		}
		return ui.JSON(c, explanations)
	})
}

func newExplanationJSON(e *pb.Explanation) explanationJSON {
	return explanationJSON{
		Kind: display.Word(e.GetKind()), State: display.Word(e.GetState()), Asked: timeText(e.GetAsked()),
		AdmittedBy: e.GetAdmittedBy(), Rule: e.GetRule(), Detail: e.GetDetail(),
		Source: e.GetSource(), Identities: e.GetIdentities(), Claims: json.RawMessage(e.GetClaims()), Refusal: e.GetRefusal(),
		Rules: ui.Map(e.GetRules(), func(v *pb.RuleVerdict) verdictJSON { return verdictJSON{v.GetRule(), v.GetFits(), v.GetReason()} }),
	}
}

func printExplanation(c *cli.Context, e explanationJSON) {
	line := func(label, text string) {
		if text != "" {
			ui.Printf(c, "  %s%s\n", label, display.Text(text))
		}
	}
	ui.Printf(c, "%s %s: %s\n", e.Kind, display.Name(c.Args().First()), cmp.Or(e.State, "not admitted"))
	switch {
	case e.Rule != "":
		line("It was admitted ", cmp.Or(e.Detail, "by the rule "+e.Rule))
	case e.AdmittedBy != "":
		line("It was admitted by no rule, but as follows. ", e.AdmittedBy+": "+e.Detail)
	case e.Detail != "":
		line("It was ", e.Detail)
	case e.Asked == "":
		line("", "No rule admitted it. It was imported, or decided by an earlier release; see `"+decisionLine(c, c.Args().First(), "show")+"`.")
	}
	if e.Asked == "" {
		return
	}
	line("", "A request at "+e.Asked+" from "+cmp.Or(e.Source, "an unknown address")+" was not admitted.")
	line("Reason: ", e.Refusal)
	line("Identity: ", strings.Join(e.Identities, ", "))
	line("Claims: ", string(e.Claims))
	for _, v := range e.Rules {
		if v.Fits {
			line("", "The rule "+v.Rule+" fits it now.")
		} else {
			line("", "The rule "+v.Rule+" does not fit: "+v.Reason)
		}
	}
	if len(e.Rules) == 0 {
		line("", "The policy has no rules.")
	}
}

// extensionFlags reads the values of --extension.
func extensionFlags(texts []string) (map[string]string, error) {
	values := map[string]string{}
	for _, text := range texts {
		name, value, _ := strings.Cut(text, "=")
		if _, twice := values[name]; value == "" || twice {
			return nil, cmdline.Usagef("--extension takes KEY=VALUE, once for each key, and not %q", text)
		}
		if _, err := ca.NewExtension(name, value); err != nil {
			return nil, cmdline.Usagef("--extension: %v", err)
		}
		values[name] = value
	}
	return values, nil
}

func amendCommand() *cli.Command {
	return &cli.Command{
		Name:      "amend",
		Usage:     "change a signed host's extensions and alt names, from its next renewal on",
		ArgsUsage: "NAME",
		Description: `The certificates that the host has stay valid as they are, until they end. To take a
fact away at once, revoke the host and enrol it again. With no flag, it shows what
the next renewal has.

Examples:
  fleetpki amend web1.example.com --extension pp_role=api --remove-extension pp_zone
  fleetpki amend web1.example.com --alt-name www.example.com`,
		Flags: []cli.Flag{
			&cli.StringSliceFlag{Name: "extension", Usage: "set the extension `KEY=VALUE`"},
			&cli.StringSliceFlag{Name: "remove-extension", Usage: "remove the extension `KEY`"},
			&cli.StringSliceFlag{Name: "alt-name", Usage: "add the alt `NAME` or address"},
			&cli.StringSliceFlag{Name: "remove-alt-name", Usage: "remove the alt `NAME` or address"},
		},
		Action: amendHost,
	}
}

func amendHost(c *cli.Context) error {
	if c.NArg() != 1 {
		return cmdline.Usagef("give one name")
	}
	name := c.Args().First()
	set, err := extensionFlags(c.StringSlice("extension"))
	if err != nil {
		return err
	}
	return withPolicyService(c, func(service pb.PolicyServiceClient) error {
		reply, err := service.Amend(c.Context, &pb.AmendRequest{
			Name: name, SetExtensions: set, RemoveExtensions: cmdline.List(c, "remove-extension"),
			AddAltNames: cmdline.List(c, "alt-name"), RemoveAltNames: cmdline.List(c, "remove-alt-name"),
		})
		if err != nil {
			return err
		}
		result := amendJSON{name, reply.GetChanged(), reply.GetPending(), map[string]string{}, ui.OrEmpty(reply.GetAltNames())}
		maps.Copy(result.Extensions, reply.GetExtensions())
		has := slices.Clone(result.AltNames)
		for _, key := range slices.Sorted(maps.Keys(result.Extensions)) {
			has = append(has, key+"="+result.Extensions[key])
		}
		ui.Printf(c, "The next renewal of %s has %s\n", display.Name(name), display.Text(cmp.Or(strings.Join(has, ", "), "no alt name and no extension")))
		if result.Pending {
			ui.Notef(c, "It gets that when it next runs `fleetpki renew puppet`, and its present certificate stays valid until %s.", timeText(reply.GetNotAfter()))
		}
		return ui.JSON(c, result)
	})
}
