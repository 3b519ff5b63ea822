package fleettest

import (
	"context"
	"log"
	"os"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/server"
)

// Sample is an authority for an Example function, which has no test to fail: any error ends the process.
type Sample struct {
	Dir, GRPCAddress string
	// Stop ends the authority, and removes its directory.
	Stop func()
}

// StartSample makes a P-256 CA in a temporary directory, and serves it on loopback.
func StartSample() Sample {
	dir, err := os.MkdirTemp("", "fleetpki-example")
	must(err)
	ctx, cancel := context.WithCancel(context.Background())
	_, err = offline.Init(ctx, offline.InitOptions{Dir: dir, KeyType: ca.ECP256})
	must(err)
	ready, ended := make(chan server.Addresses), make(chan struct{})
	go func() {
		defer close(ended)
		must(server.Run(ctx, server.Config{
			Authority: authority.Options{Dir: dir},
			Listen:    "127.0.0.1:0", GRPCListen: "127.0.0.1:0",
			OnReady: func(at server.Addresses) { ready <- at },
		}))
	}()
	return Sample{Dir: dir, GRPCAddress: (<-ready).GRPC, Stop: func() {
		cancel()
		<-ended
		must(os.RemoveAll(dir))
	}}
}

// FrontendToken makes a token for a frontend of this name.
func (s Sample) FrontendToken(name string) string {
	conn, err := client.Open(s.Dir, pb.Role_ROLE_ADMIN, nil)
	must(err)
	defer conn.Close()
	reply, err := pb.NewAdminServiceClient(conn).CreateToken(context.Background(), &pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: name}})
	must(err)
	return reply.GetToken()
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
