package main

import (
	"cmp"
	"crypto"
	"fmt"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/datadir"
	"github.com/fleetpki/fleetpki/internal/keyfile"
)

// rootKeyFlags are for the commands that call openRootKey.
func rootKeyFlags() []cli.Flag {
	return []cli.Flag{&cli.StringFlag{Name: "root-key", Usage: "the `FILE` that holds the root's key", DefaultText: "DIR/root-key.pem"}}
}

// openRootKey returns the root's key, which is used here and never sent to the authority.
func openRootKey(c *cli.Context) (crypto.Signer, error) {
	key, err := keyfile.Read(cmp.Or(c.String("root-key"), datadir.Dir(dataDir(c)).RootKey()))
	if err != nil {
		return nil, fmt.Errorf("this needs the root's key; if it is kept offline, bring it here and name it with --root-key: %w", err)
	}
	return key, nil
}
