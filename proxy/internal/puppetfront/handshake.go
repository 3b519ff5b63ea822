package puppetfront

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/internal/link/finding"
)

const admitFrontendAlone = "set client-auth to need and ssl-ca-cert to " + certificateFile + " in its webserver.conf, and reload it"

var exposedCheck = finding.Check{Code: "puppet-upstream-exposed", Level: finding.Fault, Fix: admitFrontendAlone}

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
		if !sameKey(leaf.PublicKey, f.opts.CompilerKey()) {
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

// checkExposure calls the compiler without a certificate, to see whom else it admits.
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
