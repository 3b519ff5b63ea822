// Package fleettest runs an authority inside a test, and makes the keys and
// requests of its hosts.
package fleettest

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/server"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
)

// Authority is an authority on loopback that stops when its test ends.
type Authority struct {
	Dir, PuppetAddress, GRPCAddress string
	// Admin calls as the data directory's admin.
	Admin pb.AdminServiceClient
	// Options take effect at the next Start.
	Options authority.Options

	t    testing.TB
	stop func()
}

// StartAuthority makes a P-256 CA and serves it, without rate limits.
func StartAuthority(t testing.TB, configure ...func(*authority.Options)) *Authority {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "authority")
	_, err := offline.Init(t.Context(), offline.InitOptions{Dir: dir, KeyType: ca.ECP256})
	require.NoError(t, err)
	return ServeAuthority(t, dir, configure...)
}

// StartAuthorityOn is StartAuthority with the store in the empty database at url.
func StartAuthorityOn(t testing.TB, url string, configure ...func(*authority.Options)) *Authority {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "authority")
	at, err := postgres.Parse(url)
	require.NoError(t, err)
	_, err = offline.Init(t.Context(), offline.InitOptions{Dir: dir, Store: at, KeyType: ca.ECP256})
	require.NoError(t, err)
	return ServeAuthority(t, dir, configure...)
}

// StartPeer serves another authority on a's database, which it reaches at url, from a copy of a's keys.
func (a *Authority) StartPeer(url string, configure ...func(*authority.Options)) *Authority {
	a.t.Helper()
	dir := datadir.Dir(filepath.Join(a.t.TempDir(), "peer"))
	require.NoError(a.t, os.CopyFS(dir.SigningKeys(), os.DirFS(datadir.Dir(a.Dir).SigningKeys())))
	at, err := postgres.Parse(url)
	require.NoError(a.t, err)
	return ServeAuthority(a.t, string(dir), append(configure, func(o *authority.Options) { o.Store = at })...)
}

// ServeAuthority serves the CA in dir.
func ServeAuthority(t testing.TB, dir string, configure ...func(*authority.Options)) *Authority {
	t.Helper()
	a := &Authority{Dir: dir, PuppetAddress: ReservePort(t), GRPCAddress: ReservePort(t), Options: authority.Options{Dir: dir}, t: t}
	for _, change := range configure {
		if change != nil {
			change(&a.Options)
		}
	}
	a.Start()
	t.Cleanup(a.Stop)
	return a
}

// Start serves again after Stop, on the same ports.
func (a *Authority) Start() {
	a.t.Helper()
	ctx, cancel := context.WithCancel(context.WithoutCancel(a.t.Context()))
	ready, ended := make(chan server.Addresses, 1), make(chan error, 1)
	config := server.Config{Authority: a.Options, Listen: a.PuppetAddress, GRPCListen: a.GRPCAddress, OnReady: func(at server.Addresses) { ready <- at }}
	go func() { ended <- server.Run(ctx, config) }()
	select {
	case at := <-ready:
		a.PuppetAddress, a.GRPCAddress = at.Puppet, at.GRPC
	case err := <-ended:
		cancel()
		require.FailNow(a.t, "the authority did not start", "%v", err)
	}
	admin, err := client.Open(a.Dir, pb.Role_ROLE_ADMIN, nil)
	a.stop = func() {
		cancel()
		require.NoError(a.t, admin.Close())
		require.NoError(a.t, <-ended)
		AwaitClosed(a.t, config.Listen)
		AwaitClosed(a.t, config.GRPCListen)
	}
	require.NoError(a.t, err)
	a.Admin = pb.NewAdminServiceClient(admin)
}

// Stop ends the authority, if it runs.
func (a *Authority) Stop() {
	if stop := a.stop; stop != nil {
		a.stop = nil
		stop()
	}
}

// Token makes a token.
func (a *Authority) Token(request *pb.CreateTokenRequest) token.Token {
	a.t.Helper()
	reply, err := a.Admin.CreateToken(a.t.Context(), request)
	require.NoError(a.t, err)
	t, err := token.Parse(reply.GetToken())
	require.NoError(a.t, err)
	return t
}

// TokenFile makes a token and returns the file that holds it.
func (a *Authority) TokenFile(role pb.Role, name string, altNames ...string) string {
	a.t.Helper()
	t := a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: role, Name: name, AltNames: altNames}})
	path := filepath.Join(a.t.TempDir(), "token")
	require.NoError(a.t, os.WriteFile(path, []byte(t.Reveal()+"\n"), 0o600))
	return path
}

// Join returns a new frontend's or admin's connection, and the directory with its credentials.
func (a *Authority) Join(grant *pb.Grant) (*client.Client, string) {
	a.t.Helper()
	dir := a.t.TempDir()
	role := state.HolderRole(grant.GetRole())
	_, err := client.Join(a.t.Context(), dir, role, []string{a.GRPCAddress}, a.Token(&pb.CreateTokenRequest{Grant: grant}))
	require.NoError(a.t, err)
	c, err := client.Open(dir, role, nil)
	require.NoError(a.t, err)
	a.t.Cleanup(func() { _ = c.Close() })
	return c, dir
}

// TLS returns a client configuration that trusts this CA and shows cert, if one is given.
func (a *Authority) TLS(cert ...tls.Certificate) *tls.Config {
	a.t.Helper()
	bundle, err := os.ReadFile(datadir.Dir(a.Dir).Bundle())
	require.NoError(a.t, err)
	config := &tls.Config{RootCAs: x509.NewCertPool(), MinVersion: tls.VersionTLS12}
	require.True(a.t, config.RootCAs.AppendCertsFromPEM(bundle))
	if len(cert) > 0 {
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &cert[0], nil }
	}
	return config
}

// HTTP returns a client with the configuration of TLS.
func (a *Authority) HTTP(cert ...tls.Certificate) *http.Client {
	a.t.Helper()
	transport := &http.Transport{TLSClientConfig: a.TLS(cert...)}
	a.t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport}
}

// Credentials returns the certificate and key of a role in a data directory.
func Credentials(t testing.TB, dir string, role pb.Role) tls.Certificate {
	t.Helper()
	cert, err := tls.LoadX509KeyPair(datadir.Dir(dir).Certificate(role), datadir.Dir(dir).Key(role))
	require.NoError(t, err)
	return cert
}
