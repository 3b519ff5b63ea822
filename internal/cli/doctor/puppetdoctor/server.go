package puppetdoctor

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/fleetpki/fleetpki/ca"
)

const caPrefix = "/puppet-ca/v1/"

// server is what an address shows to a client without a certificate.
type server struct {
	address string
	timeout time.Duration
	// err is why the first request failed. The chain may be known all the same.
	err   error
	chain pool
	// bundleReply and crlReply are kept to say why there is no bundle, or no CRL.
	bundleReply, crlReply reply
	bundle                pool
	crls                  crlSet
	isPuppet              bool
	// usable is false once a fault of this server has been reported.
	usable bool
}

type reply struct {
	err    error
	status int
	body   []byte
	chain  pool
	puppet bool
	// ahead is how far the server's clock is certain to be ahead of ours, if it told the time.
	ahead time.Duration
	dated bool
}

func (s *server) leaf() *x509.Certificate { return s.chain.first() }

func visit(ctx context.Context, address string, timeout time.Duration) *server {
	s := &server{address: address, timeout: timeout}
	s.bundleReply = s.get(ctx, caPrefix+"certificate/ca", maxPEMSize, nil)
	s.err, s.chain = s.bundleReply.err, s.bundleReply.chain
	if s.err != nil {
		return s
	}
	if s.bundle = parsed(s.bundleReply, ca.ParseCertificates); s.bundle != nil {
		s.crlReply = s.get(ctx, caPrefix+"certificate_revocation_list/ca", maxCRLSize, nil)
		s.crls = parsed(s.crlReply, ca.ParseCRLs)
	}
	s.isPuppet = s.bundle != nil || s.bundleReply.puppet ||
		s.get(ctx, pluginsPath, maxPEMSize, nil).puppet ||
		string(s.get(ctx, "/status/v1/simple", maxPEMSize, nil).body) == "running"
	return s
}

// parsed returns nil unless the reply holds what was asked for.
func parsed[T any](r reply, parse func([]byte) ([]T, error)) []T {
	if r.status != http.StatusOK {
		return nil
	}
	all, _ := parse(r.body)
	return all
}

// get uses a connection of its own, follows no redirect and uses no proxy, so
// that it reaches the given address alone.
func (s *server) get(ctx context.Context, path string, limit int64, identity *tls.Certificate) reply {
	ctx, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	var shown atomic.Pointer[pool]
	transport := &http.Transport{DisableKeepAlives: true, MaxResponseHeaderBytes: maxPEMSize, TLSClientConfig: &tls.Config{
		InsecureSkipVerify: true, //nolint:gosec // A faulty chain has to be seen to be explained, and no secret is sent.
		// This runs before the server proves that it holds the key.
		VerifyConnection: func(state tls.ConnectionState) error {
			chain := pool(state.PeerCertificates[:min(len(state.PeerCertificates), maxPath)])
			shown.Store(&chain)
			return nil
		},
	}}
	if identity != nil {
		// Agents present their certificate whichever CAs the server asks for.
		transport.TLSClientConfig.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return identity, nil }
	}
	var r reply
	if r.err = r.fetch(ctx, transport, "https://"+s.address+path, limit); r.err != nil {
		r.status = 0
	}
	if errors.Is(r.err, context.DeadlineExceeded) {
		r.err = fmt.Errorf("no answer within %s", s.timeout)
	}
	if chain := shown.Load(); chain != nil {
		r.chain = *chain
	}
	return r
}

func (r *reply) fetch(ctx context.Context, transport *http.Transport, url string, limit int64) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	request.Header.Set("Accept", "application/json")
	if strings.HasPrefix(request.URL.Path, caPrefix) {
		request.Header.Set("Accept", "text/plain")
	}
	sent := time.Now()
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if date, err := http.ParseTime(response.Header.Get("Date")); err == nil {
		r.dated, r.ahead = true, max(time.Until(date), 0)+min(date.Sub(sent), 0)
	}
	if r.body, err = io.ReadAll(io.LimitReader(response.Body, limit+1)); err != nil {
		return err
	}
	if int64(len(r.body)) > limit {
		return fmt.Errorf("its answer is longer than %d MiB", limit>>20)
	}
	r.status = response.StatusCode
	r.puppet = response.Header.Get("X-Puppet-Version") != "" || strings.HasPrefix(string(r.body), "Forbidden request: ")
	return nil
}

// String says what came back, in few words.
func (r reply) String() string {
	if r.err != nil {
		return fmt.Sprintf("%.200s", r.err)
	}
	text := strings.TrimSpace(string(r.body))
	if text == "" || strings.HasPrefix(text, "<") {
		return fmt.Sprintf("HTTP %d", r.status)
	}
	return fmt.Sprintf("HTTP %d %.200q", r.status, text)
}

// isAlert reports whether the server itself ended TLS.
func isAlert(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Op == "remote error"
}
