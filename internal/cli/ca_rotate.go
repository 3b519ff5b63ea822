package cli

import (
	"crypto/x509"
	"fmt"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
)

// stepOutcomes say what each step did, and what it found if it had been taken before.
var stepOutcomes = map[pb.Step]struct {
	done, already string
	next          []string
}{
	pb.Step_STEP_PUBLISH:  {"Published a new CA. The old one still signs.", "A new CA is published already.", []string{newBundleAdvice}},
	pb.Step_STEP_ACTIVATE: {"The new CA signs from now on.", "The new CA signs already.", nil},
	pb.Step_STEP_RETIRE: {"Retired the old CA.", "No rotation is under way, so there is nothing to retire.",
		[]string{"Give every agent the new certs/ca.pem and crl.pem, so that it stops trusting the old CA.", newBundleAdvice}},
	pb.Step_STEP_ABANDON: {"Took the new CA back.", "No rotation is under way, so there is nothing to abandon.", []string{newBundleAdvice}},
}

func caRotateCommand() *cli.Command {
	const description = `Replaces the intermediate by one with a new key, under the same root. Take the
steps in order; each says what to do before the next, and may be repeated.

Examples:
  fleetpki ca rotate publish --root-key /media/safe/root-key.pem
  fleetpki ca rotate publish --csr issuer.csr
  fleetpki ca rotate publish --chain issuer.pem --crl root.crl
  fleetpki ca rotate activate
  fleetpki ca rotate retire --root-key /media/safe/root-key.pem
  fleetpki ca rotate retire --crl root.crl
  fleetpki ca rotate abandon`
	step := func(step pb.Step, usage string, flags ...cli.Flag) *cli.Command {
		return &cli.Command{Name: display.Word(step), Usage: usage, Description: description, Flags: flags, Action: func(c *cli.Context) error {
			return asCAAdmin(c, func(service pb.CAServiceClient) error {
				return takeStep(c, service, &pb.RotateCARequest{Step: step, Force: c.Bool("force")})
			})
		}}
	}
	return &cli.Command{
		Name: "rotate", Usage: "move to a new intermediate CA, in safe stages", Description: description,
		Subcommands: []*cli.Command{
			{
				Name: "publish", Usage: "add a new intermediate to the bundle; the old one goes on signing", Description: description,
				Flags:  append(signingFlags("15y"), &cli.StringFlag{Name: "key-type", Usage: "the `TYPE` of the new key, as for init", DefaultText: "that of the old one"}),
				Action: runPublish,
			},
			step(pb.Step_STEP_ACTIVATE, "sign with the new intermediate, and move the servers to it",
				&cli.BoolFlag{Name: "force", Usage: "even if an authority lacks the new key, or a frontend or its compiler the new bundle"}),
			{
				Name: "retire", Usage: "stop trusting the old intermediate, and revoke it on the root's CRL", Description: description,
				Flags: retireFlags(), Action: runRetire,
			},
			step(pb.Step_STEP_ABANDON, "take back an intermediate that was published and never activated"),
		},
	}
}

func runPublish(c *cli.Context) error {
	keyType := c.String("key-type")
	if _, err := ca.ParseKeyType(keyType); err != nil && c.IsSet("key-type") {
		return cmdline.Usagef("--key-type: %v", err)
	}
	signed, err := readSigned(c)
	if err != nil {
		return err
	}
	return asCAAdmin(c, func(service pb.CAServiceClient) error {
		request := func() ([]byte, error) {
			reply, err := service.RequestCA(c.Context, &pb.RequestCARequest{NewKey: true, KeyType: keyType})
			return reply.GetCsr(), err
		}
		if c.IsSet("csr") {
			return writeRequest(c, request, "ca", "rotate", "publish")
		}
		d, err := describeCA(c, service)
		if err != nil {
			return err
		}
		ttl := cmdline.Value[time.Duration](c, "ttl")
		if signed == nil && d.GetStage() == pb.Stage_STAGE_STEADY && !signsAtAuthority(d) {
			if signed, err = signIntermediate(c, d, request, ttl); err != nil {
				return err
			}
		}
		return takeStep(c, service, &pb.RotateCARequest{Step: pb.Step_STEP_PUBLISH, Signed: signed, Ttl: durationpb.New(ttl), KeyType: keyType})
	})
}

// signIntermediate signs the new CA here. It opens the root's key first, so that the authority makes no key in vain.
func signIntermediate(c *cli.Context, d *pb.CADescription, request func() ([]byte, error), ttl time.Duration) (*pb.Signed, error) {
	root, chain, err := openRoot(c, d)
	if err != nil {
		return nil, err
	}
	der, err := request()
	if err != nil {
		return nil, err
	}
	csr, err := x509.ParseCertificateRequest(der)
	if err != nil {
		return nil, err
	}
	cert, err := root.SignReplacement(chain.Find(d.GetChain().GetIssuerIds()[0]), csr.Subject.CommonName, csr.PublicKey, time.Now(), ttl)
	if err != nil {
		return nil, err
	}
	return &pb.Signed{Certificates: rawCertificates(cert)}, nil
}

func takeStep(c *cli.Context, service pb.CAServiceClient, request *pb.RotateCARequest) error {
	reply, err := service.RotateCA(c.Context, request)
	if err != nil {
		return err
	}
	words := stepOutcomes[request.GetStep()]
	if !reply.GetChanged() {
		return showCA(c, service, caOutcome{said: words.already})
	}
	if request.GetNoRevoke() {
		words.done += " It was not revoked, so whoever has its key can still issue under the root."
	}
	return showCA(c, service, caOutcome{true, words.done, words.next})
}

func retireFlags() []cli.Flag {
	return append(rootKeyFlags(),
		&cli.StringSliceFlag{Name: "crl", Usage: "install the CRL in `FILE`, on which a root that is elsewhere has revoked the old intermediate"},
		&cli.BoolFlag{Name: "no-revoke", Usage: "leave the old intermediate valid for whoever trusts the root"},
		&cli.BoolFlag{Name: "force", Usage: "cut off whatever still depends on it, also authorities that have not moved and compilers that have not reloaded"},
	)
}

func runRetire(c *cli.Context) error {
	request := &pb.RotateCARequest{Step: pb.Step_STEP_RETIRE, Force: c.Bool("force"), NoRevoke: c.Bool("no-revoke")}
	if c.IsSet("root-key") && c.IsSet("crl") || request.GetNoRevoke() && (c.IsSet("root-key") || c.IsSet("crl")) {
		return cmdline.Usagef("give only one of --root-key, --crl and --no-revoke")
	}
	if c.IsSet("crl") {
		crls, err := readCRLFiles(c.StringSlice("crl"))
		if err != nil {
			return err
		}
		request.Signed = &pb.Signed{Crls: crls}
	}
	return asCAAdmin(c, func(service pb.CAServiceClient) (err error) {
		if request.GetSigned() == nil && !request.GetNoRevoke() {
			if request.Signed, err = revokeOldCA(c, service); err != nil {
				return err
			}
		}
		return takeStep(c, service, request)
	})
}

// revokeOldCA signs the root's next CRL. It returns nil if none is needed, or if
// the authority will refuse anyway, so that nobody fetches the root's key in vain.
func revokeOldCA(c *cli.Context, service pb.CAServiceClient) (*pb.Signed, error) {
	reply, err := service.DescribeCA(c.Context, &pb.DescribeCARequest{ToRevoke: true})
	d := reply.GetDescription()
	if err != nil || len(reply.GetToRevoke()) == 0 || len(d.GetDependents())+len(d.GetStragglers()) > 0 && !c.Bool("force") {
		return nil, err
	}
	chain, err := ca.ParseChain(d.GetChain().GetBundle())
	if err != nil {
		return nil, err
	}
	var old []*x509.Certificate
	for _, der := range reply.GetToRevoke() {
		cert, err := x509.ParseCertificate(der)
		if err != nil || !ca.IssuedBy(cert, chain.Root()) {
			return nil, err // The authority names the CA whose CRL it needs.
		}
		old = append(old, cert)
	}
	key, err := openRootKey(c)
	if err != nil {
		return nil, fmt.Errorf("cannot revoke the old CA on the root's CRL: %w\nif the key cannot be brought here, have the root revoke %q (serial %s) and pass its new CRL with --crl; --no-revoke retires it without revoking",
			err, old[0].Subject.CommonName, ca.ListSerials(old))
	}
	root, err := ca.NewIssuer(chain.Root(), key)
	if err != nil {
		return nil, err
	}
	previous, err := ca.ParseCRL(d.GetRootCrl())
	if err != nil {
		return nil, err
	}
	crl, err := root.RevokeCAs(previous, time.Now(), old...)
	return &pb.Signed{Crls: [][]byte{crl}}, err
}
