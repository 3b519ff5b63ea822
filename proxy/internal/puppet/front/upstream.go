package front

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"path/filepath"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/proxy/internal/files"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

// ParseUpstream reads the URL of a compiler. Its errors never quote the text, which may hold a password.
func ParseUpstream(text string) (*url.URL, error) {
	upstream, err := url.Parse(text)
	if err != nil {
		err = errors.New("is not a URL")
	} else {
		err = checkUpstream(upstream)
	}
	if err != nil {
		return nil, fmt.Errorf("--puppet-upstream %w; give the compiler's own port, as in https://127.0.0.1:18140", err)
	}
	return &url.URL{Scheme: upstream.Scheme, Host: upstream.Host}, nil
}

// Address returns the HOST:PORT of an upstream.
func Address(upstream *url.URL) string {
	port := "80"
	if upstream.Scheme == "https" {
		port = "443"
	}
	return net.JoinHostPort(upstream.Hostname(), cmp.Or(upstream.Port(), port))
}

func checkUpstream(u *url.URL) error {
	switch {
	case u.User != nil:
		return errors.New("must not hold credentials")
	case u.Scheme != "https" && u.Scheme != "http" || u.Hostname() == "":
		return errors.New("must begin with https:// and a host")
	case u.Scheme == "http" && !netaddr.IsLoopback(u.Hostname()):
		return errors.New("must be https off loopback, or catalogs would travel unencrypted and whoever reaches that port could pass for any agent")
	case u.Port() != "" && !netaddr.CanDial(u.Port()):
		return errors.New("has a port outside 1 to 65535")
	case u.Path != "" && u.Path != "/" || u.RawQuery != "" || u.Fragment != "":
		return errors.New("must have no path or query")
	}
	return nil
}

const keyFile = "compiler-client-key.pem"

// OpenIdentity returns the certificate that the frontend in dir shows to its
// compiler, and makes it if need be.
//
// It is self-signed. A compiler believes the identity headers of any client that
// completes its handshake, so it must trust this one certificate and not the
// fleet's CA, under which every agent has one. It is trusted for as long as the
// compiler has the file, so it has no end and outlasts every rotation of the CA.
func OpenIdentity(dir string) (*tls.Certificate, error) {
	keyPath, path := filepath.Join(dir, keyFile), filepath.Join(dir, files.FrontendCertificate)
	key, err := keyfile.ReadOrCreate(keyPath, ca.ECP256)
	if err != nil {
		return nil, err
	}
	if held, err := keyfile.ReadCertificates(path); err == nil && len(held) == 1 && ca.SameKey(key.Public(), held[0].PublicKey) {
		return &tls.Certificate{Certificate: [][]byte{held[0].Raw}, Leaf: held[0], PrivateKey: key}, nil
	}
	template := &x509.Certificate{
		// Without a common name it is no host, so a compiler that ignores the
		// headers takes each request for an anonymous one.
		Subject:   pkix.Name{Organization: []string{"fleetpki frontend"}},
		NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, time.December, 31, 23, 59, 59, 0, time.UTC),
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}, BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	cert, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	return &tls.Certificate{Certificate: [][]byte{der}, Leaf: cert, PrivateKey: key}, durable.WriteFile(path, ca.EncodeCertificates(cert), 0o644)
}

const acceptFrontendAlone = "set client-auth to need and ssl-ca-cert to " + files.FrontendCertificate + " in its webserver.conf, and reload it"

var exposedCheck = finding.Check{Code: "puppet-upstream-exposed", Level: finding.Fault, Fix: acceptFrontendAlone}

// CheckStopped fails if the compiler was last seen to accept others than the frontend, since it then serves on without it.
func (f *Front) CheckStopped(context.Context) error {
	if slices.ContainsFunc(f.problems.List(), func(p *pb.Problem) bool { return p.GetFinding().GetCode() == exposedCheck.Code }) {
		return errors.New("its compiler accepts other clients than this frontend")
	}
	return nil
}

// clientCertificate answers a server's request for one.
type clientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error)

// dialTLS connects to the compiler, and sends nothing to any other server.
func (f *Front) dialTLS(ctx context.Context, show clientCertificate) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	raw, err := new(net.Dialer).DialContext(ctx, "tcp", Address(f.opts.Upstream))
	if err != nil {
		return nil, err
	}
	// No server name is sent, since Jetty would hold each agent's Host header against it.
	conn := tls.Client(raw, &tls.Config{
		InsecureSkipVerify:   true, //nolint:gosec // VerifyConnection takes its place.
		VerifyConnection:     func(seen tls.ConnectionState) error { return f.verifyCompiler(ctx, seen) },
		GetClientCertificate: show,
	})
	if err := conn.HandshakeContext(ctx); err != nil {
		_ = raw.Close()
		return nil, err
	}
	return conn, nil
}

// verifyCompiler knows a compiler whose ssldir the frontend keeps by its key. That
// outlasts renewals and rotations, so agents are served while a reload is due. Any
// other needs an unrevoked certificate of the fleet for the upstream's host.
func (f *Front) verifyCompiler(ctx context.Context, seen tls.ConnectionState) (err error) {
	leaf := seen.PeerCertificates[0]
	if f.opts.CompilerKey != nil {
		if !ca.SameKey(leaf.PublicKey, f.opts.CompilerKey()) {
			return fmt.Errorf("the server there shows a certificate (%.100q) that is not for the key in --puppet-ssldir", leaf.Subject.CommonName)
		}
		return nil
	}
	trust := f.opts.Trust()
	if trust == nil {
		return errors.New("this frontend has no CA bundle yet")
	}
	if err := errors.Join(trust.Verify(leaf, x509.ExtKeyUsageServerAuth, time.Now()), leaf.VerifyHostname(f.opts.Upstream.Hostname())); err != nil {
		return err
	}
	_, err = f.opts.Identify(ctx, &seen)
	return err
}

// checkExposure calls the compiler without a certificate, to see whom else it accepts.
// What it cannot find out, because the compiler is down, stays as it was last seen.
func (f *Front) checkExposure(ctx context.Context) {
	var trusted [][]byte
	conn, err := f.dialTLS(ctx, func(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
		trusted = request.AcceptableCAs
		return &tls.Certificate{}, nil
	})
	status := 0
	if err == nil {
		defer conn.Close()
		// TLS 1.3 refuses a client only after the handshake, so it takes a request to tell.
		status, _ = f.askStatus(ctx, &http.Transport{
			DisableKeepAlives: true,
			DialTLSContext:    func(context.Context, string, string) (net.Conn, error) { return conn, nil },
		})
	}
	another := func(subject []byte) bool { return !bytes.Equal(subject, f.opts.Identity.Leaf.RawSubject) }
	switch {
	case status != 0 && status != http.StatusBadRequest: // nginx refuses with 400.
		f.problems.Set(exposedCheck, fmt.Errorf("the compiler at %s answers clients that have no certificate, so whoever reaches that port can pass for any agent", f.opts.Upstream))
	case slices.ContainsFunc(trusted, another):
		f.problems.Set(exposedCheck, fmt.Errorf("the compiler at %s admits other certificates than the frontend's, and their holders can pass for any agent", f.opts.Upstream))
	case len(trusted) > 0:
		f.problems.Set(exposedCheck, nil)
	}
}

const (
	// idlePoll is how often a compiler that seems well is looked at.
	idlePoll = 5 * time.Second
	// longestRestart is how long a compiler may take to come back from a restart.
	longestRestart = 2 * time.Minute
)

var outageCheck = finding.Check{Code: "puppet-upstream-down", Level: finding.Fault, Fix: "start it with plain HTTP on that port, or correct --puppet-upstream"}

func (f *Front) failed(cause error) {
	f.downSince.CompareAndSwap(nil, new(time.Now()))
	fix := outageCheck.Fix
	if f.opts.Identity != nil {
		fix = "start it, or correct --puppet-upstream; if it runs, give it ssl-port, ssl-cert and ssl-key, " + acceptFrontendAlone
	}
	f.problems.Set(outageCheck, errkind.WithFix(fix, "the compiler at %s does not answer, so agents get 503: %w", f.opts.Upstream, cause))
	flow.Wake(f.outages)
}

func (f *Front) answered() {
	f.downSince.Store(nil)
	f.problems.Set(outageCheck, nil)
}

// mayBeRestarting reports whether the compiler is worth an agent's wait. Once
// it is not, the agent does better to apply its cached catalog.
func (f *Front) mayBeRestarting() bool {
	since := f.downSince.Load()
	return since == nil || time.Since(*since) < longestRestart
}

// probeOutages notices an outage, and its end, even if a load balancer has sent the agents elsewhere.
func (f *Front) probeOutages(ctx context.Context) {
	for pause := time.Duration(0); ; pause = idlePoll {
		select {
		case <-f.outages:
		case <-time.After(pause):
			f.look(ctx)
			continue
		case <-ctx.Done():
			return
		}
		backoff := worker.Backoff{Max: 10 * time.Second}
		for up := false; !up; up = f.answers(ctx) {
			if !flow.Sleep(ctx, time.Second+backoff.Next()) {
				return
			}
		}
		f.answered()
	}
}

// look makes a request only over TLS, where nothing less shows that the compiler accepts the frontend.
func (f *Front) look(ctx context.Context) {
	conn, err := f.transport.DialContext(ctx, "tcp", Address(f.opts.Upstream))
	if err == nil {
		_ = conn.Close()
	}
	if err == nil && f.opts.Identity != nil {
		f.checkExposure(ctx)
		if _, err = f.askStatus(ctx, f.transport); errors.Is(err, context.DeadlineExceeded) {
			return // A compiler that is only busy has not failed.
		}
	}
	if err != nil && ctx.Err() == nil {
		f.failed(err)
	}
}

func (f *Front) answers(ctx context.Context) bool {
	if f.opts.Identity != nil {
		f.checkExposure(ctx)
	}
	_, err := f.askStatus(ctx, f.transport)
	return err == nil
}

// askStatus returns the status of the compiler's reply to a request that costs it little.
func (f *Front) askStatus(ctx context.Context, transport *http.Transport) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, f.opts.Upstream.String()+"/status/v1/simple", nil)
	if err != nil {
		return 0, err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return 0, err
	}
	_ = response.Body.Close()
	return response.StatusCode, nil
}
