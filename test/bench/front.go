//go:build linux

package main

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
)

const repliesPerRun = 10

// catalog is what the stand-in for a compiler answers.
var catalog = bytes.Repeat([]byte("resource\n"), 3000)

// nginxConfig is the manual's, but keeps its connections to the compiler, as front mode does.
// Its arguments are the ssldir, the compiler's name, the frontend's directory, the port to listen on and the compiler's address.
const nginxConfig = `daemon off;
pid pid;
worker_processes auto;
events {}
http {
access_log off;
client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
ssl_protocols TLSv1.2 TLSv1.3;
upstream kept { server %[5]s; keepalive 32; }
server {
  listen 127.0.0.1:%[4]d ssl;
  ssl_certificate %[1]s/certs/%[2]s.pem;
  ssl_certificate_key %[1]s/private_keys/%[2]s.pem;
  ssl_client_certificate %[1]s/certs/ca.pem;
  ssl_crl %[1]s/crl.pem;
  ssl_verify_client optional;
  ssl_verify_depth 2;
  ssl_session_cache off;
  proxy_set_header X-Client-Verify $ssl_client_verify;
  proxy_set_header X-Client-DN $ssl_client_s_dn;
  proxy_set_header X-Client-Cert $ssl_client_escaped_cert;
  proxy_ssl_certificate %[3]s/fleetpki-frontend.pem;
  proxy_ssl_certificate_key %[3]s/compiler-client-key.pem;
  proxy_ssl_trusted_certificate %[1]s/certs/ca.pem;
  proxy_ssl_verify on;
  proxy_ssl_verify_depth 2;
  proxy_ssl_name %[2]s;
  proxy_http_version 1.1;
  proxy_set_header Connection "";
  location / { proxy_pass https://kept; }
}
}
`

const agentName = "agent.bench.test"

// compiler stands in for one. It takes the key of the ssldir that a frontend keeps.
type compiler struct {
	ssldir   string
	listener net.Listener
	pair     atomic.Pointer[tls.Certificate]
}

func (c *compiler) serve() (stop func() error) {
	server := &http.Server{ReadHeaderTimeout: patience, ErrorLog: log.New(io.Discard, "", 0), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Client-Verify") != "SUCCESS" || r.Header.Get("X-Client-DN") != "CN="+agentName || r.Header.Get("X-Client-Cert") == "" {
			http.Error(w, "nobody vouches for this agent", http.StatusForbidden)
			return
		}
		w.Header().Set("Content-Length", strconv.Itoa(len(catalog)))
		_, _ = w.Write(catalog) // The agent notices.
	})}
	config := &tls.Config{
		MinVersion: tls.VersionTLS12, ClientAuth: tls.RequireAnyClientCert, DynamicRecordSizingDisabled: true,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c.pair.Load(), nil },
	}
	go func() { _ = server.Serve(tls.NewListener(c.listener, config)) }()
	return server.Close
}

// takeKey returns the name in the ssldir's certificate.
func (c *compiler) takeKey() (string, error) {
	keys, err := filepath.Glob(filepath.Join(c.ssldir, "private_keys", "*.pem"))
	if err != nil || len(keys) != 1 {
		return "", fmt.Errorf("the frontend has put %d keys into %s, not one", len(keys), c.ssldir)
	}
	file := filepath.Base(keys[0])
	pair, err := tls.LoadX509KeyPair(filepath.Join(c.ssldir, "certs", file), keys[0])
	c.pair.Store(&pair)
	return strings.TrimSuffix(file, ".pem"), err
}

// measureFront covers the target front.
func (b *bench) measureFront(ctx context.Context) error {
	authority, err := b.newAuthority(ctx, ca.ECP256)
	if err != nil {
		return err
	}
	defer authority.stop()
	agent, err := newAgent(authority.server)
	if err != nil {
		return err
	}
	c := &compiler{ssldir: filepath.Join(b.work, "ssl")}
	if c.listener, err = net.Listen("tcp", anyPort); err != nil {
		return err
	}
	stop := c.serve()
	defer stop() //nolint:errcheck // Nothing follows.
	upstream := c.listener.Addr().String()
	frontend, err := b.newFrontend(ctx, authority, nil, "--puppet-upstream", "https://"+upstream, "--puppet-ssldir", c.ssldir, "--puppet-owner", strconv.Itoa(os.Geteuid()))
	if err != nil {
		return err
	}
	defer frontend.discard()
	if agent.ServerName, err = c.takeKey(); err != nil {
		return err
	}
	frontend.name = "front mode"
	servers := []*server{frontend.server}
	if _, missing := exec.LookPath("nginx"); missing != nil {
		log.Print("SKIPPED nginx: it is not on PATH")
	} else {
		s, d, err := b.startNginx(ctx, func(port int) string {
			return fmt.Sprintf(nginxConfig, c.ssldir, agent.ServerName, frontend.ownDir, port, upstream)
		})
		if err != nil {
			return err
		}
		defer d.stop()
		servers = append(servers, s)
	}
	b.note("front", "An agent's run is one handshake with an RSA-4096 key, and ten replies of 27 KB from a stand-in for a compiler, over mutual TLS on kept connections. "+
		"Front mode shows agents its own P-256 key, and nginx the compiler's RSA key.")
	return b.eachRun(func(int) error {
		costs, err := inTurns(servers, func(s *server, _ int) (figure, error) { return b.runAgents(s, agent) })
		b.compare("front", "CPU per agent run", goal{AtMost: 0.6}, costs[0], costs[1:]...)
		return err
	})
}

// newAgent has Puppet's default key, and offers the key exchange that its OpenSSL does.
func newAgent(authority *server) (*tls.Config, error) {
	key, err := ca.RSA4096.Generate()
	if err != nil {
		return nil, err
	}
	h, err := newHost(agentName, key)
	if err != nil {
		return nil, err
	}
	config, err := authority.enrolAgent(h)
	if err != nil {
		return nil, err
	}
	config.CurvePreferences = []tls.CurveID{tls.X25519}
	return config, nil
}

func (b *bench) startNginx(ctx context.Context, config func(port int) string) (*server, *daemon, error) {
	dir, err := os.MkdirTemp(b.work, "nginx")
	port, portErr := freePort()
	if err := errors.Join(err, portErr); err != nil {
		return nil, nil, err
	}
	if err := writeFiles(dir, map[string]string{"config": config(port)}); err != nil {
		return nil, nil, err
	}
	cmd := command(ctx, nil, "nginx", "-e", "stderr", "-p", dir, "-c", filepath.Join(dir, "config"))
	// Killed, it would leave its workers behind.
	cmd.Cancel, cmd.SysProcAttr.Pdeathsig = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, syscall.SIGTERM
	d, err := b.startDaemon(cmd)
	if err != nil {
		return nil, nil, err
	}
	// It writes this file once it listens.
	for deadline := time.Now().Add(patience); !durable.Exists(filepath.Join(dir, "pid")); time.Sleep(pollInterval) {
		if d.exited() || time.Now().After(deadline) {
			return nil, nil, d.failedToStart(errors.New("it never became ready"))
		}
	}
	return &server{name: "nginx", address: fmt.Sprint("127.0.0.1:", port), pids: []int{cmd.Process.Pid}}, d, nil
}

func (b *bench) runAgents(s *server, agent *tls.Config) (figure, error) {
	const what = "agent runs"
	request := fmt.Appendf(nil, "GET /puppet/v3/catalog/%s?environment=production HTTP/1.1\r\nHost: %s\r\nAccept: application/json\r\n\r\n", agentName, agent.ServerName)
	f, err := rate(what, s.name, s.pids, func() (int, error) {
		count := max(b.fleet/10, 1)
		return count, each(b.clients, count, func(_, _ int) error {
			c := &client{address: s.address, config: agent}
			defer c.close()
			for range repliesPerRun {
				body, err := c.do(request)
				if err != nil {
					return err
				}
				if !bytes.Equal(body, catalog) {
					return s.wrong(what, errors.New("it is not the compiler's reply"))
				}
			}
			return nil
		})
	})
	return f.cpuEach(), err
}
