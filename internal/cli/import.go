package cli

import (
	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/display"
)

type findingJSON struct {
	Code    string `json:"code"`
	Subject string `json:"subject"`
	Cause   string `json:"cause"`
	Action  string `json:"action"`
}

func importCommand() *cli.Command {
	return &cli.Command{
		Name:  "import",
		Usage: "take over an existing Puppet CA, or the keys of Salt masters",
		Description: `Examples:
  fleetpki import puppet /etc/puppetlabs/puppetserver/ca --name puppet
  fleetpki import salt /etc/salt/pki/master`,
		Subcommands: []*cli.Command{importPuppetCommand(), importSaltCommand()},
	}
}

func newFindingJSON(f authority.Finding) findingJSON { return findingJSON(f) }

func printFindings(c *cli.Context, findings []authority.Finding) {
	if len(findings) > 0 {
		printf(c, "%s:\n", plural(len(findings), "finding"))
	}
	for _, f := range findings {
		printf(c, "  %s: %s\n    -> %s\n", display.Text(f.Subject), display.Text(f.Cause), f.Action)
	}
	if len(findings) > 0 {
		printf(c, "\n")
	}
}
