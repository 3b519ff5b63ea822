package cli

import (
	"cmp"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"fmt"

	"github.com/urfave/cli/v2"
	"google.golang.org/grpc"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer/outsideca"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
)

func caCommand() *cli.Command {
	return &cli.Command{
		Name:  "ca",
		Usage: "show, extend and rotate the CA",
		Description: `Tokens and bootstrap's fingerprint survive all of these.

Examples:
  fleetpki ca show
  fleetpki ca extend --root-key /media/safe/root-key.pem
  fleetpki ca rotate publish`,
		Subcommands: []*cli.Command{caShowCommand(), caFingerprintCommand(), caExtendCommand(), caRotateCommand(), caCRLCommand()},
	}
}

// asCAAdmin is asAdmin for the CA's own service.
func asCAAdmin(c *cli.Context, use func(pb.CAServiceClient) error) error {
	return connectAsAdmin(c, func(conn grpc.ClientConnInterface) error { return use(pb.NewCAServiceClient(conn)) })
}

func describeCA(c *cli.Context, service pb.CAServiceClient) (*pb.CADescription, error) {
	reply, err := service.DescribeCA(c.Context, &pb.DescribeCARequest{})
	return reply.GetDescription(), err
}

type fingerprintJSON struct {
	Root   string `json:"root_fingerprint"`
	Bundle string `json:"bundle_fingerprint"`
}

func fingerprintsOf(record *pb.Chain) (fingerprintJSON, error) {
	chain, err := ca.ParseChain(record.GetBundle())
	if err != nil {
		return fingerprintJSON{}, err
	}
	first := chain.Certificates()[0]
	if ids := record.GetIssuerIds(); len(ids) > 0 {
		first = cmp.Or(chain.Find(ids[0]), first)
	}
	if succession := record.GetSuccession(); len(succession) > 0 {
		if first, err = x509.ParseCertificate(succession[0]); err != nil {
			return fingerprintJSON{}, err
		}
	}
	// Puppet puts colons into ca_fingerprint itself, and one that has them never matches.
	pinned, whole := peerid.PinOf(chain.Root(), first), sha256.Sum256(record.GetBundle())
	return fingerprintJSON{Root: hex.EncodeToString(pinned[:]), Bundle: hex.EncodeToString(whole[:])}, nil
}

func caFingerprintCommand() *cli.Command {
	return &cli.Command{
		Name:  "fingerprint",
		Usage: "print the hash by which a new host knows this CA",
		Description: `The plain one is for bootstrap. It names this CA and its successors, and no other
CA under a shared root. The bundle's is for Puppet's ca_fingerprint, and changes with
the bundle. Without the authority, both come from the files in DIR.

Examples:
  fleetpki ca fingerprint
  fleetpki ca fingerprint --bundle`,
		Flags:  []cli.Flag{&cli.BoolFlag{Name: "bundle", Usage: "print the value for Puppet's ca_fingerprint"}},
		Action: printFingerprint,
	}
}

func printFingerprint(c *cli.Context) error {
	record, err := currentChain(c)
	if err != nil {
		return err
	}
	prints, err := fingerprintsOf(record)
	if err != nil {
		return fmt.Errorf("%s is not a usable CA bundle: %w", datadir.Dir(dataDir(c)).Bundle(), err)
	}
	if c.Bool("bundle") {
		return ui.Resultf(c, prints, "%s\n", prints.Bundle)
	}
	return ui.Resultf(c, prints, "%s\n", prints.Root)
}

func currentChain(c *cli.Context) (record *pb.Chain, err error) {
	unreachable := asCAAdmin(c, func(service pb.CAServiceClient) error {
		reply, err := service.GetChain(c.Context, &pb.GetChainRequest{})
		record = reply.GetChain()
		return err
	})
	if unreachable == nil {
		return record, nil
	}
	dir := datadir.Dir(dataDir(c))
	record = &pb.Chain{}
	if record.Bundle, err = outsideca.ReadFile(dir.Bundle()); err != nil {
		return nil, unreachable
	}
	if c.Bool("bundle") {
		ui.Notef(c, "The authority was not reached, so this is the hash of %s.", dir.Bundle())
	}
	// A bundle does not say which of its CAs is the fleet's, but the issuer of the directory's own certificate is.
	for _, role := range []pb.Role{pb.Role_ROLE_ADMIN, pb.Role_ROLE_FRONTEND} {
		if path, _ := keyfile.ReadCertificates(dir.Certificate(role)); len(path) > 1 {
			record.IssuerIds = append(record.IssuerIds, ca.IssuerID(path[1]))
		}
	}
	if succession, err := keyfile.ReadCertificates(dir.Succession()); err == nil {
		record.Succession = [][]byte{succession[0].Raw}
	}
	return record, nil
}

func caCRLCommand() *cli.Command {
	return &cli.Command{
		Name:      "crl",
		Usage:     "install newer CRLs of the CAs whose keys are elsewhere",
		ArgsUsage: "FILE...",
		Description: `Each file is PEM or DER. One bad CRL refuses them all; an older one is ignored. A newer
one needs a higher number, and must still list the CAs that were retired.

Examples:
  fleetpki ca crl corporate-root.crl`,
		Action: installCRLs,
	}
}

func installCRLs(c *cli.Context) error {
	if c.NArg() == 0 {
		return cmdline.Usagef("name the files that hold the CRLs")
	}
	crls, err := readCRLFiles(c.Args().Slice())
	if err != nil {
		return err
	}
	return asCAAdmin(c, func(service pb.CAServiceClient) error {
		reply, err := service.InstallCRLs(c.Context, &pb.InstallCRLsRequest{Crls: crls})
		if err != nil {
			return err
		}
		if !reply.GetChanged() {
			return showCA(c, service, caOutcome{said: "No CRL given is newer than the one served."})
		}
		return showCA(c, service, caOutcome{true, "Installed the newer CRLs.", []string{"See that every agent fetches crl.pem again before its copy ends."}})
	})
}
