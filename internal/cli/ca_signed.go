package cli

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"os"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/authority/signer/outsideca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
)

// signingFlags choose between the root's key here, and a root that is elsewhere.
func signingFlags(ttl string) []cli.Flag {
	return append(rootKeyFlags(),
		cmdline.Flag("ttl", ttl, "what is signed here lasts for `DURATION` from now", display.ParseDuration),
		&cli.StringFlag{Name: "csr", Usage: "only write a request to `FILE`, for a root that is elsewhere"},
		&cli.StringSliceFlag{Name: "chain", Usage: "install the certificates in `FILE`, which that root signed"},
		&cli.StringSliceFlag{Name: "crl", Usage: "with --chain, also install the CRLs in `FILE`"},
	)
}

// readSigned checks the use of signingFlags, and returns nil without --chain.
func readSigned(c *cli.Context) (signed *pb.Signed, err error) {
	elsewhere := c.IsSet("csr") || c.IsSet("chain")
	switch {
	case c.IsSet("csr") && c.IsSet("chain"):
		return nil, cmdline.Usagef("give --csr first, and --chain once the request is signed")
	case elsewhere && (c.IsSet("root-key") || c.IsSet("ttl")):
		return nil, cmdline.Usagef("with --csr or --chain nothing is signed here; leave out --root-key and --ttl")
	case c.IsSet("crl") && !c.IsSet("chain"):
		return nil, cmdline.Usagef("--crl goes with --chain; for CRLs alone, use `fleetpki ca crl FILE`")
	case !c.IsSet("chain"):
		return nil, nil
	}
	signed = &pb.Signed{}
	certs, err := outsideca.ReadCertificates(c.StringSlice("chain"))
	if err != nil {
		return nil, err
	}
	signed.Certificates = rawCertificates(certs...)
	signed.Crls, err = readCRLFiles(c.StringSlice("crl"))
	return signed, err
}

func rawCertificates(certs ...*x509.Certificate) [][]byte {
	return ui.Map(certs, func(cert *x509.Certificate) []byte { return cert.Raw })
}

func readCRLFiles(paths []string) ([][]byte, error) {
	crls, err := outsideca.ReadCRLs(paths)
	return ui.Map(crls, func(crl *x509.RevocationList) []byte { return crl.Raw }), err
}

type csrJSON struct {
	CSR  string   `json:"csr"`
	Next []string `json:"next"`
}

// writeRequest writes the file of --csr, and replaces nothing but an earlier request. then is the command to suggest next.
func writeRequest(c *cli.Context, request func() ([]byte, error), then ...string) error {
	path := c.String("csr")
	if held, err := outsideca.ReadFile(path); !errors.Is(err, os.ErrNotExist) &&
		(err != nil || len(held) > 0 && !bytes.HasPrefix(held, []byte("-----BEGIN CERTIFICATE REQUEST")) || bytes.Count(held, []byte("-----BEGIN")) > 1) {
		return fmt.Errorf("%s exists and is not a certificate request; give --csr a new file", path)
	}
	der, err := request()
	if err != nil {
		return err
	}
	if err := durable.WriteFile(path, ca.EncodeRequest(der), 0o644); err != nil {
		return err
	}
	next := []string{
		"Have the root sign it as a CA, with the subject and extensions that it asks for.",
		"Then run: " + commandLine(c, append(then, "--chain", "FILE", "--crl", "FILE")...),
	}
	ui.Printf(c, "Wrote a request to %s.\n", display.Name(path))
	ui.Lines(c, "Next", next)
	return ui.JSON(c, csrJSON{absolute(path), next})
}

// signsAtAuthority reports whether the root issues leaves, so that the authority has its key.
func signsAtAuthority(d *pb.CADescription) bool { return len(d.GetRootCrl()) == 0 }

func openRoot(c *cli.Context, d *pb.CADescription) (*ca.Issuer, *ca.Chain, error) {
	chain, err := ca.ParseChain(d.GetChain().GetBundle())
	if err != nil {
		return nil, nil, err
	}
	key, err := openRootKey(c)
	if err != nil {
		return nil, nil, fmt.Errorf("%w; if it cannot be brought here, use --csr", err)
	}
	root, err := ca.NewIssuer(chain.Root(), key)
	return root, chain, err
}

// rootKeyFlags are for the commands that call openRootKey.
func rootKeyFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "root-key", Usage: "the `FILE` that holds the root's key", DefaultText: "DIR/root-key.pem"},
		&cli.StringFlag{Name: "root-passphrase-file", Usage: "the `FILE` with the passphrase of the root's key", DefaultText: "that of the key files"},
		kmsFlag(), passphraseFlag(),
	}
}

// rootKeyPath returns --root-key. It refuses a PKCS#11 URI, whose PIN an error about a file would quote.
func rootKeyPath(c *cli.Context) (string, error) {
	if custody.IsURI(c.String("root-key")) {
		return "", cmdline.Usagef("--root-key takes a file; name a PKCS#11 token with --kms")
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
		if secrets.Passphrase, err = secretFile("root-passphrase-file", c.String("root-passphrase-file")); err != nil {
			return nil, err
		}
	}
	return custody.OpenRoot(c.Context, datadir.Dir(dataDir(c)), path, secrets)
}
