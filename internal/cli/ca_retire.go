package cli

import (
	"crypto/x509"
	"fmt"
	"time"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
)

func retireFlags() []cli.Flag {
	return append(rootKeyFlags(),
		&cli.StringSliceFlag{Name: "crl", Usage: "install the CRL in `FILE`, on which a root that is elsewhere has revoked the old intermediate"},
		&cli.BoolFlag{Name: "no-revoke", Usage: "leave the old intermediate valid for whoever trusts the root"},
		&cli.BoolFlag{Name: "force", Usage: "cut off whatever still hangs on it, also authorities that have not moved and compilers that have not reloaded"},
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
