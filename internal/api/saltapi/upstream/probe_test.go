package upstream_test

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

// watched is a healthy salt-api that can be broken in each way, and a client that probes it.
type watched struct {
	t      *testing.T
	salt   *salt
	dir    string
	config upstream.Config
	client *upstream.Client
	stop   func()

	certificate atomic.Pointer[tls.Certificate]
	plain       atomic.Bool
	handler     atomic.Pointer[http.HandlerFunc]
}

type watchedListener struct {
	net.Listener
	*watched
}

// Accept hangs up while there is no handler.
func (l watchedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	switch {
	case err != nil || l.plain.Load():
		return conn, err
	case l.handler.Load() == nil:
		_ = conn.Close()
	}
	return tls.Server(conn, &tls.Config{Certificates: []tls.Certificate{*l.certificate.Load()}}), nil
}

func startWatched(t *testing.T) *watched {
	w := &watched{t: t, salt: startSalt(t, nil), stop: func() {}}
	w.config, w.dir = configure(t, w.salt)
	w.issue("127.0.0.1", time.Hour)
	w.trust()
	w.mend()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := &http.Server{ErrorLog: log.New(io.Discard, "", 0), Handler: http.HandlerFunc(func(reply http.ResponseWriter, r *http.Request) {
		if handler := w.handler.Load(); handler != nil {
			(*handler)(reply, r)
		}
	})}
	go func() { _ = server.Serve(watchedListener{l, w}) }()
	t.Cleanup(func() { w.stop(); _ = server.Close() })
	w.config.URLs = []string{"https://" + l.Addr().String()}
	return w
}

func (w *watched) serve(handler http.HandlerFunc) { w.handler.Store(&handler) }

func (w *watched) mend() { w.serve(w.salt.ServeHTTP); w.plain.Store(false) }

func (w *watched) issue(address string, life time.Duration) {
	key, err := ca.ECP256.Generate()
	require.NoError(w.t, err)
	template := &x509.Certificate{IPAddresses: []net.IP{net.ParseIP(address)}, NotBefore: time.Now().Add(-2 * time.Hour), NotAfter: time.Now().Add(life)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(w.t, err)
	w.certificate.Store(&tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key})
}

func (w *watched) write(name, text string) {
	require.NoError(w.t, os.WriteFile(filepath.Join(w.dir, name), []byte(text), 0o600))
}

func (w *watched) trust() {
	w.write("ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: w.certificate.Load().Certificate[0]})))
}

// reload does what SIGHUP does.
func (w *watched) reload() {
	w.stop()
	client := open(w.t, w.config, w.dir)
	ctx, cancel := context.WithCancel(w.t.Context())
	var running sync.WaitGroup
	running.Go(func() { client.Watch(ctx, 20*time.Millisecond) })
	w.client, w.stop = client, func() { cancel(); running.Wait() }
}

// await waits for one finding with this code, or for none if the code is empty.
func (w *watched) await(code string) (found *pb.HealthFinding) {
	w.t.Helper()
	require.EventuallyWithT(w.t, func(t *assert.CollectT) {
		found = append(w.client.Findings(), nil)[0]
		assert.Equal(t, code, found.GetCode(), found)
	}, patience, 5*time.Millisecond)
	return found
}

func TestEachFaultOfAnUpstreamIsFoundAndItsFixCuresIt(t *testing.T) {
	answering := func(status int) func(*watched) {
		return func(w *watched) {
			w.serve(func(reply http.ResponseWriter, _ *http.Request) {
				reply.WriteHeader(status)
				fmt.Fprint(reply, "<html>"+password)
			})
		}
	}
	trust := func(w *watched) { w.trust(); w.reload() }
	reissue := func(w *watched) { w.issue("127.0.0.1", time.Hour); trust(w) }
	setPassword := func(w *watched) { w.write("password", password+"\n") }
	for _, tt := range []struct {
		name, code, fix string
		build, cure     func(*watched)
	}{
		{"stopped", "upstream-unreachable", "systemctl restart salt-api", func(w *watched) { w.handler.Store(nil) }, (*watched).mend},
		{"another issuer", "upstream-tls", "ca_file", func(w *watched) { w.issue("127.0.0.1", time.Hour) }, trust},
		{"another name", "upstream-tls", "alt name", func(w *watched) { w.issue("127.0.0.2", time.Hour); trust(w) }, reissue},
		{"expired", "upstream-tls", "renew", func(w *watched) { w.issue("127.0.0.1", -time.Hour); trust(w) }, reissue},
		{"without TLS", "upstream-tls", "disable_ssl", func(w *watched) { w.plain.Store(true) }, (*watched).mend},
		{"a wrong password behind a good session", "upstream-login", "password_file", func(w *watched) { w.write("password", "not-"+password) }, setPassword},
		{"no password", "upstream-login", "password_file", func(w *watched) { w.write("password", "") }, setPassword},
		{"the account is gone", "upstream-login", "external_auth", answering(http.StatusUnauthorized), (*watched).mend},
		{"its master is down", "upstream-reply", "systemctl start salt-master", answering(http.StatusServiceUnavailable), (*watched).mend},
		{
			"its master has crashed", "upstream-reply", "systemctl restart salt-master",
			func(w *watched) { w.salt.masterDead.Store(true) }, func(w *watched) { w.salt.masterDead.Store(false) },
		},
		{"a wrong path", "upstream-reply", "upstream.urls", answering(http.StatusNotFound), (*watched).mend},
		{"another web server", "upstream-reply", "upstream.urls", answering(http.StatusOK), (*watched).mend},
	} {
		t.Run(tt.name, func(t *testing.T) {
			t.Parallel()
			w := startWatched(t)
			w.reload()
			w.await("")
			tt.build(w)
			found := w.await(tt.code)
			assert.Equal(t, w.config.URLs[0], found.GetSubject())
			assert.Equal(t, finding.Fault, found.GetLevel())
			assert.Contains(t, found.GetFix(), tt.fix)
			assert.NotContains(t, finding.Text(found), password)
			tt.cure(w)
			w.await("")
		})
	}
}

func TestAnUpstreamIsUnknownUntilItHasBeenTried(t *testing.T) {
	w := startWatched(t)
	answer := make(chan struct{})
	w.serve(func(reply http.ResponseWriter, r *http.Request) {
		<-answer
		w.salt.ServeHTTP(reply, r)
	})
	w.reload()
	assert.Equal(t, finding.Unknown, w.await("upstream-untried").GetLevel())
	close(answer)
	w.await("")
}

func TestProbesShareOneLoginAndRunNothing(t *testing.T) {
	w := startWatched(t)
	var requests atomic.Int32
	w.serve(func(reply http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		w.salt.ServeHTTP(reply, r)
	})
	w.reload()
	require.Eventually(t, func() bool { return requests.Load() > 5 }, patience, time.Millisecond)
	assert.EqualValues(t, 1, w.salt.logins.Load())
	assert.Zero(t, w.salt.calls.Load())
}
