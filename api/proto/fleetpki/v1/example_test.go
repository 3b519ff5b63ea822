package fleetpkiv1_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// An admin's client makes a token, and tries to sign a host. Its directory is an
// authority's own, or one that `fleetpki login` has filled.
func Example() {
	dir, address, stop := startAuthority() // in place of `fleetpki serve --init`
	defer stop()

	cert, err := tls.LoadX509KeyPair(filepath.Join(dir, "admin", "cert.pem"), filepath.Join(dir, "admin", "key.pem"))
	if err != nil {
		panic(err)
	}
	bundle, err := os.ReadFile(filepath.Join(dir, "ca.pem"))
	if err != nil {
		panic(err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(bundle)

	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{
		RootCAs:      roots,
		Certificates: []tls.Certificate{cert},
		// Any host's certificate can front a server. Only an authority's has this name.
		VerifyConnection: func(state tls.ConnectionState) error {
			if !slices.ContainsFunc(state.PeerCertificates[0].URIs, func(uri *url.URL) bool { return uri.String() == "fleetpki://authority" }) {
				return errors.New("the server is not an authority")
			}
			return nil
		},
	})))
	if err != nil {
		panic(err)
	}
	defer conn.Close()
	admin, ctx := pb.NewAdminServiceClient(conn), context.Background()

	_, err = admin.CreateToken(ctx, &pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: "web*"}})
	fmt.Println("token:", status.Code(err))

	// A decision has an outcome for each target, so one that fails does not fail the call.
	reply, err := admin.Sign(ctx, &pb.SignRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: "web1"}}}})
	if err != nil {
		panic(err)
	}
	for _, outcome := range reply.GetDecision().GetOutcomes() {
		fmt.Println(outcome.GetName()+":", outcome.GetResult())
	}
	// Output:
	// token: OK
	// web1: RESULT_NOT_FOUND
}
