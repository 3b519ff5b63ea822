package puppetmirror

import (
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
)

const (
	certifyTimeout = 20 * time.Second
	// keyType is RSA because Foreman's report processor and Choria read no other.
	keyType = ca.RSA3072
)

// certifyIfDue asks for a certificate if there is none that serves, or it is time to renew.
func (m *Mirror) certifyIfDue(ctx context.Context, id identity, trust *state.Trust) {
	cert := id.usable.cert
	switch {
	case cert != nil && !ca.RenewalDue(cert, trust.Issuers[0], m.opts.Now()):
		m.refusal = nil
		return
	case cert != nil && ca.IssuedBy(cert, trust.Issuers[0]) && time.Since(m.grantedAt) < m.opts.RenewEvery:
		return // The authority's clock may not agree that it is due.
	case m.opts.Replica.Link() != replica.Live:
		return // A replica that lags might not know that the key was revoked.
	}
	var granted *x509.Certificate
	m.start(&m.certifying, func() (err error) {
		granted, err = m.certify(ctx, id, trust.Chain)
		return err
	}, func(err error) {
		if err == nil {
			m.granted, m.grantedAt = granted, time.Now()
		}
		m.refusal = err
	})
}

// reportCertificate says why the compiler lacks a certificate, or a renewal of it.
// With holds, the compiler can load no CRL until that is mended.
func (m *Mirror) reportCertificate(holds bool) {
	check := certificateCheck
	var err error
	refused := errkind.Of(m.refusal) == errkind.Conflict
	switch {
	case refused:
		err = errkind.WithFix(fmt.Sprintf("run `%s`, and this frontend carries on by itself", m.cleanCommand()), "the authority will not certify the compiler: %w", m.refusal)
	case m.enrolling && m.opts.Replica.Link() == replica.Down:
		err = errkind.WithFix("start the authority, or let this frontend reach it", "the compiler has no usable certificate, and gets one once the authority is back")
	case m.refusal != nil:
		err = errkind.WithFix("if this stays, read the authority's log", "cannot get the compiler's certificate, and will try again: %w", m.refusal)
	}
	if !refused && !m.enrolling {
		check.Level = finding.Warning
	}
	if holds && refused {
		check.Hold = finding.Blocks
	} else if holds {
		check.Hold = finding.Delays
	}
	m.problems.Set(check, err)
}

func (m *Mirror) cleanCommand() string {
	return display.Shell("fleetpki", "clean", "--kind", "puppet", m.opts.Name)
}

// certify runs beside the main loop, so that no CRL waits for a key or the network.
func (m *Mirror) certify(ctx context.Context, id identity, chain *ca.Chain) (*x509.Certificate, error) {
	key, err := m.keyToCertify(id)
	if err != nil {
		return nil, err
	}
	request, err := keyfile.Request(key)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, certifyTimeout)
	defer cancel()
	reply, err := m.opts.Upstream.CertifyCompiler(ctx, &pb.CertifyCompilerRequest{Csr: request})
	if err != nil {
		return nil, err
	}
	cert, err := x509.ParseCertificate(reply.GetCertificate())
	switch {
	case err != nil:
		return nil, err
	case !pair{key, cert}.matches() || cert.Subject.CommonName != m.opts.Name || chain.IssuerOf(cert) == nil:
		return nil, errors.New("the authority sent a certificate for another key, name or CA")
	case !m.opts.Now().Before(cert.NotAfter):
		return nil, errors.New("the authority sent a certificate that has expired; check both clocks")
	}
	return cert, nil
}

func (m *Mirror) keyToCertify(id identity) (crypto.Signer, error) {
	if id.usable.key != nil {
		return id.usable.key, nil
	}
	if id.spareRevoked {
		if err := m.dropSpareKey(); err != nil {
			return nil, err
		}
	}
	return keyfile.ReadOrCreate(m.spareKey(), keyType)
}
