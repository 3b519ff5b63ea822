package cli

import (
	"strconv"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/cli/bootstrap"
	"github.com/fleetpki/fleetpki/keystore"
)

func bootstrapSaltCommand() *cli.Command {
	return &cli.Command{
		Name:  "salt",
		Usage: "have a key accepted, and fill a minion's pki_dir",
		Description: `With a token the key is accepted at once. With a fingerprint it waits for an admin.
--server is the Puppet port of the authority or a frontend, not a port of Salt's.

Examples:
  fleetpki bootstrap salt --server salt:8140 --pki-dir /etc/salt/pki/minion --name web1.example.com --token-file token
  fleetpki bootstrap salt --server salt:8140 --pki-dir /etc/salt/pki/minion --name web1.example.com --fingerprint "$ROOT"`,
		Flags: bootstrapFlags("rsa-2048",
			&cli.StringFlag{Name: "name", Usage: "the minion's `ID`"},
			&cli.StringFlag{Name: "pki-dir", Usage: "the `DIR` that the minion has as its pki_dir"},
		),
		Action: bootstrapSalt,
	}
}

func bootstrapSalt(c *cli.Context) error {
	o, err := bootstrapOptions(c, "pki-dir", keystore.CheckID)
	if err != nil {
		return err
	}
	result, err := bootstrap.Salt(c.Context, o)
	if err != nil {
		return err
	}
	// Unquoted, YAML would read an id such as 010 or no as something else.
	config := []string{"id: " + strconv.Quote(o.Name), "pki_dir: " + strconv.Quote(o.Dir)}
	switch {
	case result.MasterSigning:
		config = append(config, "verify_master_pubkey_sign: True")
		notef(c, "The minion will trust only masters whose keys are signed, and that have master_sign_pubkey set.")
	case result.MasterKey != "":
		notef(c, "The minion will trust only a master with the key %s.", result.MasterKey)
	default:
		notef(c, "The fleet signs no master's key, and has no single one, so the minion will trust the first master that it meets, unless master_finger is set.")
	}
	return printEnrolment(c, "accepted", result, "The minion's configuration", config...)
}
