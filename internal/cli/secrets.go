package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
)

const (
	kmsVariable            = "FLEETPKI_KMS"
	passphraseFileVariable = "FLEETPKI_KEY_PASSPHRASE_FILE" //nolint:gosec // Only its name.
)

// kmsFlag is plain text, since the error for a parsed flag would quote a PIN.
func kmsFlag() cli.Flag {
	return &cli.StringFlag{Name: "kms", Usage: "the `URI` of the PKCS#11 token that holds the keys; its PIN is in the file of pin-source, or in " + custody.PINVariable}
}

func passphraseFlag() cli.Flag {
	return &cli.StringFlag{Name: "key-passphrase-file", Usage: "the `FILE` with the passphrase of the key files; or set " + custody.PassphraseVariable}
}

func askPassphraseFlag() cli.Flag {
	return &cli.BoolFlag{Name: "ask-key-passphrase", Usage: "encrypt the key files of a new CA, and ask for a passphrase unless one was given"}
}

// keySecrets gathers what unlocks the authority's keys.
func keySecrets(c *cli.Context) (_ *custody.Secrets, err error) {
	secrets := &custody.Secrets{PIN: secretVariable(custody.PINVariable), Passphrase: secretVariable(custody.PassphraseVariable)}
	if uri := cmp.Or(c.String("kms"), os.Getenv(kmsVariable)); uri != "" {
		if secrets.Token, err = custody.ParseTokenURI(uri); err != nil {
			return nil, cmdline.Usagef("--kms: %w", err)
		}
		if secrets.Token.HoldsPIN() && strings.Contains(strings.Join(os.Args, " "), uri) {
			ui.Notef(c, "warning: a pin-value in --kms shows in `ps` while the command starts, and is not remembered; use pin-source=FILE or %s", custody.PINVariable)
		}
	}
	if path := cmp.Or(c.String("key-passphrase-file"), os.Getenv(passphraseFileVariable)); path != "" {
		if secrets.Passphrase, err = secretFile("key-passphrase-file", path); err != nil {
			return nil, err
		}
	}
	if ui.CanAsk() {
		secrets.Ask = func(prompt string) (string, error) { return ui.AskSecret(c, prompt) }
	}
	return secrets, nil
}

// secretFile reads the file that a flag names.
func secretFile(flag, path string) (string, error) {
	secret, err := textfile.ReadSecret(path)
	if err != nil {
		return "", fmt.Errorf("--%s: %w", flag, err)
	}
	return secret, nil
}

// secretVariable drops the line ending that a secret from a file brings along.
func secretVariable(name string) string { return strings.TrimRight(os.Getenv(name), "\r\n") }

// hideSecretsFromChildren is for the programs that a PKCS#11 module may start. Package subprocess keeps them from our own.
func hideSecretsFromChildren() error {
	return errors.Join(os.Unsetenv(custody.PassphraseVariable), os.Unsetenv(custody.PINVariable), os.Unsetenv(kmsVariable))
}

// choosePassphraseIfAsked carries out --ask-key-passphrase. Call it before new keys are made.
func choosePassphraseIfAsked(c *cli.Context, secrets *custody.Secrets) (err error) {
	if c.Bool("ask-key-passphrase") && secrets.Passphrase == "" {
		secrets.Passphrase, err = askNewPassphrase(c, "--key-passphrase-file")
	}
	return err
}

func warnIfPassphraseIsUnused(c *cli.Context, secrets *custody.Secrets) {
	if secrets.Passphrase != "" && !custody.Encrypted(datadir.Dir(dataDir(c))) {
		ui.Notef(c, "warning: a passphrase was given, but the keys are not encrypted; stop the authority and run `%s`", commandLine(c, "passphrase"))
	}
}

func askNewPassphrase(c *cli.Context, instead string) (string, error) {
	if !ui.CanAsk() {
		return "", cmdline.Usagef("there is no terminal to ask for a new passphrase on; give %s", instead)
	}
	return ui.AskNewSecret(c, "New key passphrase")
}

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
	report := passphraseJSON{Encrypted: !c.Bool("remove"), Files: ui.Map(paths, absolute)}
	if report.Encrypted {
		ui.Printf(c, "The new passphrase is in force, on %s.\n", ui.Plural(len(paths), "key file"))
	} else {
		ui.Printf(c, "Removed the passphrase from %s.\n", ui.Plural(len(paths), "key file"))
	}
	for _, path := range report.Files {
		ui.Printf(c, "  %s\n", display.Name(path))
	}
	return ui.JSON(c, report)
}

func newPassphrase(c *cli.Context) (string, error) {
	if c.Bool("remove") {
		return "", nil
	}
	if !c.IsSet("new-passphrase-file") {
		return askNewPassphrase(c, "--new-passphrase-file or --remove")
	}
	return secretFile("new-passphrase-file", c.String("new-passphrase-file"))
}
