package cli

import (
	"crypto/x509"
	"errors"
	"fmt"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
)

// stepOutcomes say what each step did, and what it found if it had been taken before.
var stepOutcomes = map[pb.Step]struct {
	done, already string
	next          []string
}{
	pb.Step_STEP_PUBLISH:       {"Published a new CA. The old one still signs.", "A new CA is published already.", []string{newBundleAdvice}},
	pb.Step_STEP_ACTIVATE:      {"The new CA signs from now on.", "The new CA signs already.", nil},
	pb.Step_STEP_ACTIVATE_ONLY: {"The new CA signs the next renewals of those hosts. The old one signs for all others.", "The new CA signs for those hosts already.", nil},
	pb.Step_STEP_DEACTIVATE:    {"The old CA signs for everyone again. Whatever had moved moves back in the same way.", "The old CA signs for everyone already.", nil},
	pb.Step_STEP_RETIRE: {"Retired the old CA.", "No rotation is under way, so there is nothing to retire.",
		[]string{"Hosts with the timer of `fleetpki renew puppet` stop trusting it by themselves. Give any other the new certs/ca.pem and crl.pem.", newBundleAdvice}},
	pb.Step_STEP_ABANDON: {"Took the new CA back.", "No rotation is under way, so there is nothing to abandon.", []string{newBundleAdvice}},
}

func caRotateCommand() *cli.Command {
	const description = `Replaces the intermediate by one with a new key, under the same root. Take the
steps in order; each says what to do before the next, and may be repeated.

Examples:
  fleetpki ca rotate publish --root-key /media/safe/root-key.pem
  fleetpki ca rotate publish --csr issuer.csr
  fleetpki ca rotate publish --chain issuer.pem --crl root.crl
  fleetpki ca rotate publish --kms 'pkcs11:token=fleet?module-path=MODULE.so&pin-source=FILE'
  fleetpki ca rotate activate --only web1.example.com web2.example.com
  fleetpki ca rotate activate
  fleetpki ca rotate deactivate
  fleetpki ca rotate retire --root-key /media/safe/root-key.pem
  fleetpki ca rotate retire --crl root.crl
  fleetpki ca rotate abandon`
	return &cli.Command{
		Name: "rotate", Usage: "move to a new intermediate CA, in safe stages", Description: description,
		Subcommands: []*cli.Command{
			{
				Name: "publish", Usage: "add a new intermediate to the bundle; the old one goes on signing", Description: description,
				Flags:  append(signingFlags("15y"), &cli.StringFlag{Name: "key-type", Usage: "the `TYPE` of the new key, as for init", DefaultText: "that of the old one"}),
				Action: runPublish,
			},
			{
				Name: "activate", Usage: "sign with the new intermediate, and move the fleet to it", Description: description, ArgsUsage: "[--only NAME...]",
				Flags: []cli.Flag{
					&cli.StringSliceFlag{Name: "only", Usage: "move only the host with this `NAME`, and any that follow; the old CA signs for all others"},
					&cli.BoolFlag{Name: "allow-unknown", Usage: "pass over the hosts that have never said what they hold"},
					&cli.BoolFlag{Name: "force", Usage: "even if an authority lacks the new key, or a frontend, a compiler or a host the new bundle"},
				},
				Action: runActivate,
			},
			{
				Name: "deactivate", Usage: "take an activation back, so that the old intermediate signs again", Description: description,
				Flags:  []cli.Flag{&cli.BoolFlag{Name: "force", Usage: "even if the new key is lost, and so cannot vouch for the old one"}},
				Action: func(c *cli.Context) error { return runStep(c, stepRequest(c, pb.Step_STEP_DEACTIVATE)) },
			},
			{
				Name: "retire", Usage: "stop trusting the old intermediate, and revoke it on the root's CRL", Description: description,
				Flags: endFlags(), Action: func(c *cli.Context) error { return endIssuer(c, pb.Step_STEP_RETIRE, pb.Stage_STAGE_ACTIVATED) },
			},
			{
				Name: "abandon", Usage: "take back a published intermediate, and revoke it if it has ever signed", Description: description,
				Flags: endFlags(), Action: func(c *cli.Context) error { return endIssuer(c, pb.Step_STEP_ABANDON, pb.Stage_STAGE_PUBLISHED) },
			},
		},
	}
}

func stepRequest(c *cli.Context, step pb.Step) *pb.RotateCARequest {
	return &pb.RotateCARequest{Step: step, Force: c.Bool("force"), AllowUnknown: c.Bool("allow-unknown"), NoRevoke: c.Bool("no-revoke")}
}

func runStep(c *cli.Context, request *pb.RotateCARequest) error {
	return asCAAdmin(c, func(service pb.CAServiceClient) error { return takeStep(c, service, request) })
}

func runActivate(c *cli.Context) error {
	request := stepRequest(c, pb.Step_STEP_ACTIVATE)
	// Neither a forgotten flag nor an empty variable may activate the new CA for all.
	switch only := append(cmdline.List(c, "only"), c.Args().Slice()...); {
	case c.IsSet("only") != (len(only) > 0):
		return cmdline.Usagef("to move a few hosts first, write --only and then their names")
	case len(only) > 0:
		request.Step, request.Only = pb.Step_STEP_ACTIVATE_ONLY, only
	}
	return runStep(c, request)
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
	secrets, err := keySecrets(c)
	if err != nil {
		return err
	}
	step := &pb.RotateCARequest{
		Step: pb.Step_STEP_PUBLISH, Signed: signed, Ttl: durationpb.New(cmdline.Value[time.Duration](c, "ttl")), KeyType: keyType, InToken: secrets.Token != nil,
	}
	return asCAAdmin(c, func(service pb.CAServiceClient) error {
		d, err := describeCA(c, service)
		if err != nil {
			return err
		}
		if !step.GetInToken() || signed != nil || d.GetStage() != pb.Stage_STAGE_STEADY {
			return publish(c, service, d, step)
		}
		undo, err := custody.Adopt(datadir.Dir(dataDir(c)), secrets.Token)
		if err != nil {
			return err
		}
		return errors.Join(publish(c, service, d, step), undo())
	})
}

func publish(c *cli.Context, service pb.CAServiceClient, d *pb.CADescription, step *pb.RotateCARequest) (err error) {
	request := func() ([]byte, error) {
		reply, err := service.RequestCA(c.Context, &pb.RequestCARequest{NewKey: true, KeyType: step.GetKeyType(), InToken: step.GetInToken()})
		return reply.GetCsr(), err
	}
	if c.IsSet("csr") {
		return writeRequest(c, request, "ca", "rotate", "publish")
	}
	if step.GetSigned() == nil && d.GetStage() == pb.Stage_STAGE_STEADY && !signsAtAuthority(d) {
		if step.Signed, err = signIntermediate(c, d, request, step.GetTtl().AsDuration()); err != nil {
			return err
		}
	}
	return takeStep(c, service, step)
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
	d, err := describeCA(c, service)
	if err != nil {
		return err
	}
	if request.GetInToken() && !d.GetNewKeyInToken() {
		return errors.New("the key of the published CA is not known to be in a PKCS#11 token; take it back with `fleetpki ca rotate abandon`, see that the authority runs this release, and publish with --kms from the start")
	}
	words := stepOutcomes[request.GetStep()]
	if !reply.GetChanged() {
		return printCA(c, d, caOutcome{said: words.already})
	}
	if request.GetInToken() {
		words.done += " The new key is in the PKCS#11 token, which the authority needs from now on in order to start."
	}
	if request.GetNoRevoke() {
		words.done += " It was not revoked, so whoever has its key can still issue under the root."
	}
	if request.GetForce() && d.GetStage() == pb.Stage_STAGE_STEADY {
		words.next = append([]string{"Any host that was cut off is now revoked, with a note on how to enrol it again: " + commandLine(c, "list", "--state", "revoked")}, words.next...)
	}
	return printCA(c, d, caOutcome{true, words.done, words.next})
}

// endFlags are for the steps that take a CA out of the bundle.
func endFlags() []cli.Flag {
	return append(rootKeyFlags(),
		&cli.StringSliceFlag{Name: "crl", Usage: "install the CRL in `FILE`, on which a root that is elsewhere has revoked the intermediate"},
		&cli.BoolFlag{Name: "no-revoke", Usage: "leave the intermediate valid for whoever trusts the root"},
		&cli.BoolFlag{Name: "allow-unknown", Usage: "pass over the hosts that were renewed, but have not been seen with their new certificates"},
		&cli.BoolFlag{Name: "force", Usage: "cut off whatever still depends on it, also authorities that have not moved and compilers that have not reloaded"},
	)
}

// endIssuer takes out the CA that does not sign, by a step that begins at the stage from.
func endIssuer(c *cli.Context, step pb.Step, from pb.Stage) error {
	request := stepRequest(c, step)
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
			if request.Signed, err = revokeIdleCA(c, service, request, from); err != nil {
				return err
			}
		}
		return takeStep(c, service, request)
	})
}

// revokeIdleCA signs the root's next CRL. It returns nil if none is needed, or if
// the authority will refuse anyway, so that nobody fetches the root's key in vain.
func revokeIdleCA(c *cli.Context, service pb.CAServiceClient, request *pb.RotateCARequest, from pb.Stage) (*pb.Signed, error) {
	reply, err := service.DescribeCA(c.Context, &pb.DescribeCARequest{ToRevoke: true})
	d := reply.GetDescription()
	dependents := d.GetDependents()
	if from == pb.Stage_STAGE_PUBLISHED {
		dependents = d.GetOnNew()
	}
	heldUp := len(dependents)+len(d.GetStragglers())+len(d.GetChain().GetEarlyHosts()) > 0 || d.GetUnconfirmed().GetCount() > 0 && !request.GetAllowUnknown()
	if err != nil || len(reply.GetToRevoke()) == 0 || d.GetStage() != from || heldUp && !request.GetForce() {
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
		return nil, fmt.Errorf("cannot revoke the CA that leaves on the root's CRL: %w\nif the key cannot be brought here, have the root revoke %q (serial %s) and pass its new CRL with --crl; --no-revoke goes on without revoking",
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
