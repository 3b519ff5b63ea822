package cli

import (
	"time"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
)

type initJSON struct {
	Dir             string   `json:"dir"`
	Bundle          string   `json:"bundle"`
	RootFingerprint string   `json:"root_fingerprint"`
	RootKeyFile     string   `json:"root_key_file,omitempty"`
	Names           []string `json:"names"`
	// Token is the URI of the PKCS#11 token that holds the keys.
	Token          string    `json:"token,omitempty"`
	OutsideCRLsEnd time.Time `json:"outside_crls_end,omitzero"`
}

func newInitJSON(c *cli.Context, rootFingerprint, rootKeyFile string, names []string) initJSON {
	if rootKeyFile != "" {
		rootKeyFile = absolute(rootKeyFile)
	}
	dir := absolute(dataDir(c))
	return initJSON{Dir: dir, Bundle: datadir.Dir(dir).Bundle(), RootFingerprint: rootFingerprint, RootKeyFile: rootKeyFile, Names: names}
}

type requestJSON struct {
	Dir         string `json:"dir"`
	Request     string `json:"request"`
	Fingerprint string `json:"fingerprint"`
}

func initCommand() *cli.Command {
	return &cli.Command{
		Name:  "init",
		Usage: "create a CA and the first admin certificate",
		Description: `Makes a root and an intermediate CA in the data directory, and never replaces one.
Under an outside root it takes two steps: --csr, and then --chain with --crl.

Examples:
  fleetpki init --name puppet --name ca.example.com
  fleetpki init --dir ./trial --key-type ec-p256
  fleetpki init --root-key /media/safe/root-key.pem --ask-key-passphrase
  fleetpki init --kms 'pkcs11:token=fleet?module-path=/usr/lib/hsm.so&pin-source=/etc/fleetpki/pin'
  fleetpki init --store 'postgres://fleetpki@db.example.com/fleetpki?sslmode=verify-full'
  fleetpki init --csr fleet.csr
  fleetpki init --chain fleet.crt --chain root.crt --crl root.crl`,
		Flags: append(initFlags(),
			&cli.StringFlag{Name: "csr", Usage: "make only a key, and write to `FILE` a request for an outside CA to sign"},
			&cli.StringSliceFlag{Name: "chain", Usage: "a `FILE` with the certificate signed from that request, or the CAs above it"},
			&cli.StringSliceFlag{Name: "crl", Usage: "a `FILE` with current CRLs of the outside CAs"},
		),
		Action: runInit,
	}
}

func initFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringSliceFlag{Name: "name", Usage: "another `HOST` name or address that clients reach the authority by"},
		cmdline.Flag("key-type", string(ca.DefaultKeyType), "the key `TYPE` of a new CA: ec-p256, ec-p384, rsa-2048, rsa-3072, rsa-4096", ca.ParseKeyType),
		&cli.BoolFlag{Name: "single-root", Usage: "give a new CA no intermediate, for agents before Puppet 6"},
		&cli.StringFlag{Name: "root-key", Usage: "write the key of a new root to this new `FILE`, outside the data directory"},
		storeFlag(), kmsFlag(), passphraseFlag(), askPassphraseFlag(),
	}
}

func runInit(c *cli.Context) error {
	secrets, err := keySecrets(c)
	if err != nil {
		return err
	}
	if c.IsSet("csr") {
		return requestCA(c, secrets)
	}
	database, err := storeLocation(c)
	if err != nil {
		return err
	}
	created, err := createCA(c, secrets, database)
	if err != nil {
		return err
	}
	printCreated(c, created)
	ui.Printf(c, "Next, start the authority:\n  %s\n", startLine(c))
	return ui.JSON(c, created)
}

func initOptions(c *cli.Context, secrets *custody.Secrets) (opts offline.InitOptions, err error) {
	if err := checkInitFlags(c); err != nil {
		return opts, err
	}
	opts = offline.InitOptions{Dir: dataDir(c), Names: cmdline.List(c, "name"), SingleRoot: c.Bool("single-root"), Secrets: secrets}
	if c.IsSet("key-type") {
		opts.KeyType = cmdline.Value[ca.KeyType](c, "key-type")
	}
	if opts.RootKeyFile, err = rootKeyPath(c); err != nil {
		return opts, err
	}
	return opts, choosePassphraseIfAsked(c, secrets)
}

func checkInitFlags(c *cli.Context) error {
	var shapes []string
	if c.Bool("single-root") {
		shapes = append(shapes, "--single-root")
	}
	for _, name := range []string{"root-key", "csr", "chain"} {
		if c.IsSet(name) {
			shapes = append(shapes, "--"+name)
		}
	}
	if len(shapes) > 1 {
		return cmdline.Usagef("%s and %s do not go together; give one of them", shapes[0], shapes[1])
	}
	if c.IsSet("csr") && c.IsSet("store") {
		return cmdline.Usagef("--csr makes no store yet; give --store later, with --chain")
	}
	if c.IsSet("chain") != c.IsSet("crl") {
		return cmdline.Usagef("--chain and --crl go together, since agents need a CRL for every CA")
	}
	return nil
}

func requestCA(c *cli.Context, secrets *custody.Secrets) error {
	opts, err := initOptions(c, secrets)
	if err != nil {
		return err
	}
	fingerprint, err := offline.RequestCA(c.Context, opts, c.String("csr"))
	if err != nil {
		return err
	}
	warnIfPassphraseIsUnused(c, secrets)
	request := requestJSON{absolute(opts.Dir), absolute(c.String("csr")), fingerprint}
	ui.Printf(c, "Wrote a request to %s. There is no CA yet.\n  Fingerprint  %s\n\n", display.Name(request.Request), fingerprint)
	ui.Printf(c, "Next, have the outside CA sign it as a CA, and bring back the chain and the CRLs:\n  %s\n", commandLine(c, "init", "--chain", "FILE", "--crl", "FILE"))
	return ui.JSON(c, request)
}

func createCA(c *cli.Context, secrets *custody.Secrets, database *postgres.URL) (initJSON, error) {
	opts, err := initOptions(c, secrets)
	if err != nil {
		return initJSON{}, err
	}
	var result offline.InitResult
	if c.IsSet("chain") {
		err = adoptInto(c, database, func() (err error) {
			result, err = offline.InitFromChain(c.Context, opts, c.StringSlice("chain"), c.StringSlice("crl"))
			return err
		})
	} else {
		opts.Store = database
		result, err = offline.Init(c.Context, opts)
	}
	if err != nil {
		return initJSON{}, err
	}
	warnIfPassphraseIsUnused(c, secrets)
	created := newInitJSON(c, result.RootFingerprint, result.RootKeyFile, ui.OrEmpty(result.Names))
	created.OutsideCRLsEnd = result.OutsideCRLsEnd
	if secrets.Token != nil {
		created.Token = secrets.Token.String()
	}
	return created, nil
}

func printCreated(c *cli.Context, created initJSON) {
	facts := ui.Facts{
		{"Root fingerprint", created.RootFingerprint}, {"CA bundle", created.Bundle}, {"Authority's names", display.Names(created.Names)}, {"PKCS#11 token", created.Token},
	}
	switch {
	case created.RootKeyFile == "":
	case created.Token != "" && !c.IsSet("root-key"):
		facts.Add("Root key", "in the PKCS#11 token (serving does not need it)")
	default:
		facts.Add("Root key", created.RootKeyFile+" (serving does not need it; keep it offline)")
	}
	if !created.OutsideCRLsEnd.IsZero() {
		facts.Add("Outside CRLs end", created.OutsideCRLsEnd.Format(time.DateOnly)+" (agents stop then, unless they have newer ones)")
	}
	ui.Printf(c, "Created a CA in %s.\n%s\n", display.Name(created.Dir), facts)
}
