//go:build linux

package main

import (
	"bufio"
	"bytes"
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/ca"
)

// patience bounds every wait, so that a stuck server fails the run.
const patience = 5 * time.Minute

// server is anything that speaks the Puppet CA API.
type server struct {
	name, address string
	keyType       ca.KeyType
	issuers       []*x509.Certificate
	agent, admin  *tls.Config
	// pids are the processes whose CPU is the server's, with their descendants.
	pids []int
}

func newServer(name, address, bundleFile, certFile, keyFile string) (*server, error) {
	bundle, err := os.ReadFile(bundleFile)
	if err != nil {
		return nil, err
	}
	s := &server{name: name, address: address, agent: &tls.Config{RootCAs: x509.NewCertPool(), MinVersion: tls.VersionTLS12}}
	if s.issuers, err = ca.ParseCertificates(bundle); err != nil {
		return nil, fmt.Errorf("%s: %w", bundleFile, err)
	}
	s.agent.RootCAs.AppendCertsFromPEM(bundle)
	pair, err := tls.LoadX509KeyPair(certFile, keyFile)
	s.admin = s.agent.Clone()
	s.admin.Certificates = []tls.Certificate{pair}
	return s, err
}

func parsePeer(text string) (*server, error) {
	required := []string{"name", "url", "ca", "cert", "key", "key-type"}
	settings := map[string]string{}
	for setting := range strings.SplitSeq(text, ",") {
		key, value, _ := strings.Cut(setting, "=")
		if key != "pid" && !slices.Contains(required, key) {
			return nil, fmt.Errorf("%q is not a setting of a peer", key)
		}
		settings[key] = value
	}
	for _, key := range required {
		if settings[key] == "" {
			return nil, fmt.Errorf("%s= is missing", key)
		}
	}
	address, err := url.Parse(settings["url"])
	if err != nil || address.Scheme != "https" || address.Port() == "" {
		return nil, errors.New("write url as https://HOST:PORT")
	}
	keyType := ca.KeyType(settings["key-type"])
	if keyType != ca.RSA4096 && keyType != ca.ECP256 {
		return nil, fmt.Errorf("key-type is %s or %s", ca.RSA4096, ca.ECP256)
	}
	s, err := newServer(settings["name"], address.Host, settings["ca"], settings["cert"], settings["key"])
	if err != nil {
		return nil, err
	}
	s.keyType = keyType
	if text, given := settings["pid"]; given {
		pid, err := strconv.Atoi(text)
		if err != nil || pid < 1 || cpuTime([]int{pid}) == 0 {
			return nil, fmt.Errorf("pid %q is not a running process", text)
		}
		s.pids = []int{pid}
	}
	return s, nil
}

// request returns a call of the CA API as it goes on the wire.
func (s *server) request(method, path, accept string, body []byte) []byte {
	text := fmt.Appendf(nil, "%s /puppet-ca/v1/%s HTTP/1.1\r\nHost: %s\r\nAccept: %s\r\n", method, path, s.address, accept)
	if body != nil {
		text = fmt.Appendf(text, "Content-Type: %s\r\nContent-Length: %d\r\n", accept, len(body))
	}
	return slices.Concat(text, []byte("\r\n"), body)
}

func (s *server) getPEM(path string) []byte {
	return s.request(http.MethodGet, path, "text/plain", nil)
}

func (s *server) getJSON(path string) []byte {
	return s.request(http.MethodGet, path, "application/json", nil)
}

func (s *server) getCRL() []byte { return s.getPEM("certificate_revocation_list/ca") }

func (s *server) putRevoked(name string) []byte {
	return s.request(http.MethodPut, "certificate_status/"+name, "application/json", []byte(`{"desired_state":"revoked"}`))
}

// client is one kept-alive connection. It shares the cores with the server, so it
// does without http.Client and its goroutines.
type client struct {
	address string
	config  *tls.Config
	conn    *tls.Conn
	reader  *bufio.Reader
	body    bytes.Buffer
}

func (c *client) connect() (err error) {
	if c.conn, err = tls.DialWithDialer(&net.Dialer{Timeout: patience}, "tcp", c.address, c.config); err != nil {
		return err
	}
	c.reader = bufio.NewReaderSize(c.conn, 16<<10)
	return c.conn.SetDeadline(time.Now().Add(2 * patience))
}

func (c *client) close() {
	if c.conn != nil {
		c.conn.Close()
		c.conn = nil
	}
}

// do returns the body of a successful reply, which is good until the next call.
func (c *client) do(request []byte) ([]byte, error) {
	if c.conn == nil {
		if err := c.connect(); err != nil {
			return nil, err
		}
	}
	if _, err := c.conn.Write(request); err != nil {
		return nil, err
	}
	reply, err := http.ReadResponse(c.reader, nil)
	if err != nil {
		return nil, err
	}
	c.body.Reset()
	_, err = c.body.ReadFrom(reply.Body)
	if err := cmp.Or(err, reply.Body.Close()); err != nil {
		return nil, err
	}
	if reply.Close {
		c.close()
	}
	if reply.StatusCode/100 != 2 {
		line, _, _ := bytes.Cut(request, []byte(" HTTP/"))
		return nil, fmt.Errorf("%s: %s: %.200q", line, reply.Status, c.body.Bytes())
	}
	return c.body.Bytes(), nil
}
