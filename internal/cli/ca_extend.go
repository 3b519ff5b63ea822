package cli

import (
	"fmt"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/state/locate"
)

const newBundleAdvice = "Where ca_fingerprint is provisioned, set it to the bundle fingerprint above."

// extender is what `ca extend` needs of the authority. That may be stopped, since one whose CA has expired cannot be reached.
type extender struct {
	describe func() (*pb.CADescription, error)
	request  func() ([]byte, error)
	extend   func(*pb.ExtendCARequest) (changed bool, err error)
}

func caExtendCommand() *cli.Command {
	return &cli.Command{
		Name:  "extend",
		Usage: "give the CAs a later end, with the same keys and names",
		Description: `Signs the root, its CRL and the intermediate again. Every certificate stays valid.
If the CA has expired already, stop the authority and run this on its machine.

Examples:
  fleetpki ca extend --root-key /media/safe/root-key.pem
  fleetpki ca extend --csr issuer.csr
  fleetpki ca extend --chain issuer.pem --crl root.crl`,
		Flags:  signingFlags("20y"),
		Action: runExtend,
	}
}

func runExtend(c *cli.Context) error {
	signed, err := readSigned(c)
	if err != nil {
		return err
	}
	reached := false
	err = asCAAdmin(c, func(service pb.CAServiceClient) error {
		if _, err := service.GetChain(c.Context, &pb.GetChainRequest{}); err != nil {
			return err
		}
		reached = true
		return runningExtender(c, service).run(c, signed)
	})
	if local, _ := locate.Initialized(dataDir(c)); reached || !local {
		return err
	}
	secrets, stoppedErr := keySecrets(c)
	if stoppedErr != nil {
		return stoppedErr
	}
	stoppedErr = authority.WhileStopped(c.Context, authority.Options{Dir: dataDir(c), Secrets: secrets}, func(a *authority.Authority, admin authority.Caller) error {
		reached = true
		ui.Notef(c, "The authority is stopped, so this works on its store.")
		return extender{
			describe: func() (*pb.CADescription, error) { return a.CA().Describe(c.Context, admin, true) },
			request:  func() ([]byte, error) { return a.CA().Request(admin, &pb.RequestCARequest{}) },
			extend:   func(r *pb.ExtendCARequest) (bool, error) { return a.CA().Extend(c.Context, admin, r) },
		}.run(c, signed)
	})
	if reached {
		return stoppedErr
	}
	return fmt.Errorf("%w; nor can its store be opened, which an expired CA needs: %w", err, stoppedErr)
}

func runningExtender(c *cli.Context, service pb.CAServiceClient) extender {
	return extender{
		describe: func() (*pb.CADescription, error) { return describeCA(c, service) },
		request: func() ([]byte, error) {
			reply, err := service.RequestCA(c.Context, &pb.RequestCARequest{})
			return reply.GetCsr(), err
		},
		extend: func(r *pb.ExtendCARequest) (bool, error) {
			reply, err := service.ExtendCA(c.Context, r)
			return reply.GetChanged(), err
		},
	}
}

func (e extender) run(c *cli.Context, signed *pb.Signed) error {
	if c.IsSet("csr") {
		return writeRequest(c, e.request, "ca", "extend")
	}
	before, err := e.describe()
	if err != nil {
		return err
	}
	ttl := cmdline.Value[time.Duration](c, "ttl")
	if signed == nil && !signsAtAuthority(before) {
		if signed, err = signExtension(c, before, ttl); err != nil {
			return err
		}
	}
	changed, err := e.extend(&pb.ExtendCARequest{Signed: signed, Ttl: durationpb.New(ttl)})
	if err != nil {
		return err
	}
	after, err := e.describe()
	if err != nil {
		return err
	}
	outcome := caOutcome{changed, "Extended the CA.", []string{
		"Give every agent the new certs/ca.pem and crl.pem before its old copies end.",
		newBundleAdvice,
		"No certificate outlasts the CA that signed it. Find those that end soon with: " + commandLine(c, "list", "--expiring", "1y"),
	}}
	if string(before.GetChain().GetBundle()) == string(after.GetChain().GetBundle()) {
		outcome.said, outcome.next = "The CAs last that long already.", nil
		if c.IsSet("chain") {
			outcome.said = "Nothing was extended: the bundle already has every certificate of --chain."
		}
		if changed {
			outcome.said += " The CRLs were renewed."
		}
	}
	return printCA(c, after, outcome)
}

func signExtension(c *cli.Context, d *pb.CADescription, ttl time.Duration) (*pb.Signed, error) {
	root, chain, err := openRoot(c, d)
	if err != nil {
		return nil, err
	}
	previous, err := ca.ParseCRL(d.GetRootCrl())
	if err != nil {
		return nil, err
	}
	now := time.Now()
	root, issuers, err := root.Extend(ui.Map(d.GetChain().GetIssuerIds(), chain.Find), now, ttl)
	if err != nil {
		return nil, err
	}
	crl, err := root.ResignCRL(previous, now)
	return &pb.Signed{Certificates: rawCertificates(append(issuers, root.Certificate())...), Crls: [][]byte{crl}}, err
}
