package cli

import (
	"fmt"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
)

type passphraseJSON struct {
	Encrypted bool     `json:"encrypted"`
	Files     []string `json:"files"`
}

func passphraseCommand() *cli.Command {
	return &cli.Command{
		Name:  "passphrase",
		Usage: "set, change or remove the passphrase of the key files",
		Description: `Covers the CA keys, the master_sign key, and the root's key if that is in the data
directory. Stop the authority first. After a crash, all have the old passphrase or
all have the new one. On a terminal it asks for what was not given.

Examples:
  fleetpki passphrase
  fleetpki passphrase --key-passphrase-file old --new-passphrase-file new
  fleetpki passphrase --root-key /media/safe/root-key.pem
  fleetpki passphrase --remove`,
		Flags: []cli.Flag{
			passphraseFlag(),
			&cli.StringFlag{Name: "new-passphrase-file", Usage: "the `FILE` with the new passphrase"},
			&cli.BoolFlag{Name: "remove", Usage: "leave the keys unencrypted"},
			&cli.StringFlag{Name: "root-key", Usage: "change only this `FILE`, a root's key that is kept elsewhere"},
		},
		Action: changePassphrase,
	}
}

func changePassphrase(c *cli.Context) error {
	if c.Bool("remove") && c.IsSet("new-passphrase-file") {
		return cmdline.Usagef("give --remove or --new-passphrase-file, not both")
	}
	rootKey, err := rootKeyPath(c)
	if err != nil {
		return err
	}
	secrets, err := keySecrets(c)
	if err != nil {
		return err
	}
	choose, paths := func() (string, error) { return newPassphrase(c) }, []string{rootKey}
	if rootKey != "" {
		err = custody.ChangeFilePassphrase(rootKey, secrets, choose)
	} else {
		paths, err = custody.ChangePassphrase(c.Context, datadir.Dir(dataDir(c)), secrets, choose)
	}
	if err != nil {
		return err
	}
	report := passphraseJSON{Encrypted: !c.Bool("remove"), Files: orEmpty(convert(paths, absolute))}
	if c.Bool("json") {
		return printJSON(c, report)
	}
	if report.Encrypted {
		printf(c, "The new passphrase is in force, on %s.\n", plural(len(paths), "key file"))
	} else {
		printf(c, "Removed the passphrase from %s.\n", plural(len(paths), "key file"))
	}
	for _, path := range report.Files {
		printf(c, "  %s\n", display.Name(path))
	}
	return nil
}

func newPassphrase(c *cli.Context) (string, error) {
	if c.Bool("remove") {
		return "", nil
	}
	if !c.IsSet("new-passphrase-file") {
		return askNewPassphrase(c, "--new-passphrase-file or --remove")
	}
	passphrase, err := textfile.ReadSecret(c.String("new-passphrase-file"))
	if err != nil {
		return "", fmt.Errorf("--new-passphrase-file: %w", err)
	}
	return passphrase, nil
}
