package postgres

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
)

// Between them, these two lists and pgtest's URL have every parameter of libpq 18 but service.
const (
	workingParameters = `application_name=x channel_binding=prefer client_encoding=auto client_encoding=UTF8 connect_timeout=60
fallback_application_name=x gssdelegation=0 gssencmode=disable gssencmode=prefer hostaddr= keepalives=0 keepalives=1 keepalives_count=3
keepalives_idle=30 keepalives_interval=5 krbsrvname=postgres load_balance_hosts=random max_protocol_version=latest min_protocol_version=3.0
options=-c%20work_mem%3D8MB replication=false require_auth=scram-sha-256 ssl_max_protocol_version=TLSv1.3 ssl_min_protocol_version=TLSv1
sslcert= sslcertmode=allow sslcompression=0 sslkey= sslmode=prefer sslnegotiation=postgres sslrootcert=system sslsni=0
target_session_attrs=read-write tcp_user_timeout=0`
	refusedParameters = `gssdelegation=1 gssencmode=require gsslib=gssapi hostaddr=db hostaddr=::1,::1 keepalives=yes keepalives_idle=-1
load_balance_hosts=x oauth_client_id=x oauth_client_secret=hunter2 oauth_issuer=x oauth_scope=x replication=database requirepeer=postgres
requiressl=1 scram_client_key=hunter2 scram_server_key=hunter2 ssl_max_protocol_version=TLSv1.1 ssl_min_protocol_version=SSLv3
sslcompression=1 sslcrl=/dev/null sslcrldir=/tmp sslkeylogfile=x sslpassword=hunter2 target_session_attrs=standby tcp_user_timeout=5000`
)

func testParameters(t *testing.T, url string) {
	for parameter := range strings.FieldsSeq(workingParameters) {
		db, err := Open(t.Context(), parse(t, url+"&"+parameter))
		require.NoError(t, err, parameter)
		require.NoError(t, db.Close())
	}
	for _, parameter := range []string{"keepalive=1", "work_mem=much", "shared_buffers=1GB"} {
		_, err := Open(t.Context(), parse(t, url+"&"+parameter))
		name, _, _ := strings.Cut(parameter, "=")
		require.ErrorContains(t, err, `"`+name+`"`)
		require.ErrorContains(t, err, "correct that parameter")
	}
}

func TestUnsupportedParametersAreRefusedByName(t *testing.T) {
	services := filepath.Join(t.TempDir(), "pg_service.conf")
	t.Setenv("PGSERVICEFILE", services)
	for parameter := range strings.FieldsSeq(refusedParameters) {
		name, _, _ := strings.Cut(parameter, "=")
		_, err := Parse("postgres://u@localhost/pki?" + parameter)
		require.ErrorContains(t, err, name)
		assert.NotContains(t, err.Error(), "hunter2")
	}
	require.NoError(t, os.WriteFile(services, []byte("[pki]\nsslcrl=/dev/null\n"), 0o600))
	_, err := Parse("postgres://u@localhost/pki?service=pki")
	require.ErrorContains(t, err, "sslcrl")
}

func TestEachHostHasItsOwnLineOfThePasswordFile(t *testing.T) {
	t.Setenv("PGPASSWORD", "")
	file := filepath.Join(t.TempDir(), "pass file")
	require.NoError(t, os.WriteFile(file, []byte("a:1:*:u:first\nb:2:*:u:second\n"), 0o600))
	var passwords []string
	for _, host := range parse(t, withParameter("postgres://u@a:1,b:2,c:3/pki", "passfile", file)).hosts {
		passwords = append(passwords, host.ConnConfig.Password)
	}
	assert.Equal(t, []string{"first", "second", "first"}, passwords)
}

func TestTLSParametersReachTheHandshake(t *testing.T) {
	key, err := ca.ECP256.Generate()
	require.NoError(t, err)
	template := &x509.Certificate{DNSNames: []string{"db.example"}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	cert, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	certFile, keyFile := filepath.Join(t.TempDir(), "cert"), filepath.Join(t.TempDir(), "key")
	require.NoError(t, os.WriteFile(certFile, ca.EncodeCertificates(cert), 0o600))
	require.NoError(t, keyfile.Write(keyFile, key))

	// handshake returns what a server that allows TLS up to most has seen.
	handshake := func(most uint16, parameters string) (seen tls.ConnectionState, err error) {
		listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
		require.NoError(t, err)
		done := make(chan struct{})
		go func() {
			defer close(done)
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			defer conn.Close()
			_, _ = pgproto3.NewBackend(conn, conn).ReceiveStartupMessage()
			_, _ = conn.Write([]byte("S"))
			server := tls.Server(conn, &tls.Config{
				Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}, ClientAuth: tls.RequestClientCert, MaxVersion: most,
			})
			_ = server.HandshakeContext(t.Context())
			seen = server.ConnectionState()
		}()
		_, err = Open(t.Context(), parse(t, fmt.Sprintf("postgres://u@db.example:%d/pki?hostaddr=127.0.0.1&sslmode=verify-full&sslrootcert=%s&sslcert=%[2]s&sslkey=%s&%s",
			listener.Addr().(*net.TCPAddr).Port, certFile, keyFile, parameters)))
		require.NoError(t, listener.Close())
		<-done
		return seen, err
	}
	seen, _ := handshake(tls.VersionTLS13, "ssl_max_protocol_version=TLSv1.2")
	assert.Equal(t, "TLS 1.2", tls.VersionName(seen.Version))
	assert.Equal(t, "db.example", seen.ServerName)
	assert.Len(t, seen.PeerCertificates, 1)
	_, err = handshake(tls.VersionTLS12, "ssl_min_protocol_version=TLSv1.3")
	require.ErrorContains(t, err, "have ssl_min_protocol_version")
}
