package cli

import (
	"crypto"
	"fmt"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
)

// rootKeyFlags are for the commands that call openRootKey.
func rootKeyFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "root-key", Usage: "the `FILE` that holds the root's key", DefaultText: "DIR/root-key.pem"},
		&cli.StringFlag{Name: "root-passphrase-file", Usage: "the `FILE` with the passphrase of the root's key", DefaultText: "that of the key files"},
		kmsFlag(), passphraseFlag(),
	}
}

// rootKeyPath keeps a URI, which may hold a PIN, out of errors about files.
func rootKeyPath(c *cli.Context) (string, error) {
	if custody.IsURI(c.String("root-key")) {
		return "", cmdline.Usagef("--root-key takes a file; name a token with --kms")
	}
	return c.String("root-key"), nil
}

// openRootKey returns the root's key, which is used here and never sent to the authority.
func openRootKey(c *cli.Context) (crypto.Signer, error) {
	path, err := rootKeyPath(c)
	if err != nil {
		return nil, err
	}
	secrets, err := keySecrets(c)
	if err != nil {
		return nil, err
	}
	if c.IsSet("root-passphrase-file") {
		if secrets.Passphrase, err = textfile.ReadSecret(c.String("root-passphrase-file")); err != nil {
			return nil, fmt.Errorf("--root-passphrase-file: %w", err)
		}
	}
	return custody.OpenRoot(c.Context, datadir.Dir(dataDir(c)), path, secrets)
}
