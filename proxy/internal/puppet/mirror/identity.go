package mirror

import (
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

// pair is a key with its certificate. Either may be nil.
type pair struct {
	key  crypto.Signer
	cert *x509.Certificate
}

func (p pair) matches() bool {
	return p.key != nil && p.cert != nil && ca.SameKey(p.key.Public(), p.cert.PublicKey)
}

// identity is what there is to make the compiler's key and certificate from.
type identity struct {
	// held is in the ssldir, with these texts.
	held              pair
	keyText, certText []byte
	// usable is the pair to install, or has no certificate if one must be asked for.
	// If it has no key either, the spare is asked for.
	usable pair
	// spareRevoked means that the spare key must be made anew.
	spareRevoked bool
}

// spareKey holds a new key until it is in the ssldir, so that a retry asks for the same one.
func (m *Mirror) spareKey() string { return filepath.Join(m.opts.Dir, "compiler-key.pem") }

// lastCertificate tells of a key's revocation even after the ssldir's certificate is deleted.
func (m *Mirror) lastCertificate() string { return filepath.Join(m.opts.Dir, "compiler-cert.pem") }

func firstCertificate(text []byte) *x509.Certificate {
	if certs, err := ca.ParseCertificates(text); err == nil {
		return certs[0]
	}
	return nil
}

// readIdentity chooses a pair. It prefers what is in place, and needs no authority.
func (m *Mirror) readIdentity(ctx context.Context, trust *state.Trust) (id identity, err error) {
	if id.keyText, err = read(m.dir.key(m.opts.Name)); err != nil {
		return id, err
	}
	if id.certText, err = read(m.dir.certificate(m.opts.Name)); err != nil {
		return id, err
	}
	id.held.key, _ = keyfile.Parse(id.keyText)
	id.held.cert = firstCertificate(id.certText)
	spare, _ := keyfile.Read(m.spareKey())
	live, revoked, err := m.sortCertificates(ctx, trust, id.held.cert)
	if err != nil {
		return id, err
	}

	isRevoked := func(key crypto.Signer) bool {
		return slices.ContainsFunc(revoked, func(cert *x509.Certificate) bool { return pair{key, cert}.matches() })
	}
	id.spareRevoked = isRevoked(spare)
	for _, key := range []crypto.Signer{id.held.key, spare} {
		for _, cert := range live {
			if candidate := (pair{key, cert}); candidate.matches() && !isRevoked(key) {
				id.usable = candidate
				return id, nil
			}
		}
	}
	if id.held.key != nil && !isRevoked(id.held.key) && certifiable(id.held.key) {
		id.usable.key = id.held.key
	}
	return id, nil
}

// sortCertificates returns the known certificates of our CA that could serve, best first, and the revoked ones.
func (m *Mirror) sortCertificates(ctx context.Context, trust *state.Trust, held *x509.Certificate) (live, revoked []*x509.Certificate, err error) {
	last, _ := read(m.lastCertificate())
	err = m.opts.Replica.View(ctx, func(v *state.View) error {
		current, _ := x509.ParseCertificate(v.Host(m.opts.Name).GetCertificate())
		for _, cert := range []*x509.Certificate{held, m.granted, current, firstCertificate(last)} {
			if cert == nil {
				continue
			}
			switch issuer := trust.Chain.IssuerOf(cert); {
			case issuer == nil:
			case v.Issuance(ca.IssuerID(issuer), cert.SerialNumber.Bytes()).GetRevocation() != nil:
				revoked = append(revoked, cert)
			case cert.Subject.CommonName == m.opts.Name && m.opts.Now().Before(cert.NotAfter):
				live = append(live, cert)
			}
		}
		return nil
	})
	// What the authority has just granted replaces what it renews.
	if i := slices.Index(live, m.granted); i > 0 && (!m.granted.NotAfter.Before(live[0].NotAfter) || !ca.IssuedBy(live[0], trust.Issuers[0])) {
		live[0], live[i] = live[i], live[0]
	}
	return live, revoked, err
}

func certifiable(key crypto.Signer) bool {
	request, err := keyfile.Request(key)
	if err == nil {
		_, err = ca.ParseKeyRequest(request)
	}
	return err == nil
}

// installPair writes the key and then the certificate. The spare key is dropped
// last, so that a start after a kill can finish the job.
func (m *Mirror) installPair(id identity, chain *ca.Chain) (err error) {
	keyText, sameKey := id.keyText, pair{id.held.key, id.usable.cert}.matches()
	if !sameKey {
		if keyText, err = keyfile.Encode(id.usable.key); err != nil {
			return err
		}
	}
	// The compiler sends this file as it is, and never completes the chain from ca.pem.
	path := chain.Path(id.usable.cert)
	certText := ca.EncodeCertificates(path[:max(1, len(path)-1)]...)
	if certs, _ := ca.ParseCertificates(id.certText); slices.EqualFunc(certs, path, (*x509.Certificate).Equal) {
		certText = id.certText // The root at its end does no harm.
	}
	// A file may hold the key as well, and then is worth keeping for that.
	_, bareErr := keyfile.Parse(id.certText)
	renewal := sameKey && id.held.matches() && chain.IssuerOf(id.held.cert) != nil && bareErr != nil

	if err := m.replace(m.dir.key(m.opts.Name), id.keyText, keyText, keyMode, true); err != nil {
		return err
	}
	if err := m.replace(m.dir.certificate(m.opts.Name), id.certText, certText, publicMode, !renewal); err != nil {
		return err
	}
	m.granted = nil
	last := durable.File{Path: m.lastCertificate(), Data: certText, Mode: publicMode}
	if err := last.Keep(); err != nil {
		return err
	}
	return m.dropSpareKey()
}

func (m *Mirror) dropSpareKey() error {
	if err := os.Remove(m.spareKey()); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// checkNames tells of the token's names that a certificate from before the frontend lacks.
func (m *Mirror) checkNames(ctx context.Context, cert *x509.Certificate) error {
	missing := slices.DeleteFunc(slices.Clone(m.opts.AltNames(ctx)), func(name string) bool { return cert.VerifyHostname(name) == nil })
	if len(missing) == 0 {
		return nil
	}
	return errkind.WithFix(fmt.Sprintf("run `%s` to have it replaced now; its next renewal adds them too", m.cleanCommand()),
		"the compiler's certificate lacks the token's alt names %s, so agents that dial those refuse it", strings.Join(missing, ", "))
}

const (
	certifyTimeout = 20 * time.Second
	// keyType is RSA because Foreman's report processor and Choria read no other.
	keyType = ca.RSA3072
)

// certifyIfDue asks for a certificate if there is none that serves, or it is time to renew.
func (m *Mirror) certifyIfDue(ctx context.Context, id identity, trust *state.Trust) {
	cert, link := id.usable.cert, m.opts.Replica.Link()
	switch {
	case cert != nil && !ca.RenewalDue(cert, trust.Issuers[0], m.opts.Now()):
		m.refusal = nil
		return
	case cert != nil && ca.IssuedBy(cert, trust.Issuers[0]) && time.Since(m.grantedAt) < m.opts.RenewEvery:
		return // The authority's clock may not agree that it is due.
	case link != replica.Live:
		m.certifying.deferred = link != replica.Down
		return // A replica that lags might not know that the key was revoked.
	}
	a := &m.certifying
	if a.running() || time.Now().Before(a.retryAt) {
		return
	}
	answer := make(chan certified, 1)
	a.answer = answer
	m.workers.Go(func() {
		cert, err := m.certify(ctx, id, trust.Chain)
		answer <- certified{cert, err}
		m.wake()
	})
}

// attempt is the mirror's request for a certificate, of which one runs at a time.
type attempt struct {
	// answer is nil unless a request is running.
	answer chan certified
	// deferred means that this round made no request, since the link to the authority is still coming up.
	deferred bool
	backoff  worker.Backoff
	// retryAt is zero unless the last request failed.
	retryAt time.Time
}

type certified struct {
	cert *x509.Certificate
	err  error
}

func (a *attempt) running() bool { return a.answer != nil }

// shorten returns how long the main loop may sleep, if it meant to for delay.
func (a *attempt) shorten(delay time.Duration) time.Duration {
	if a.running() || a.retryAt.IsZero() {
		return delay
	}
	rest := time.Until(a.retryAt)
	if rest <= 0 {
		a.retryAt = time.Time{}
	}
	return min(delay, rest)
}

// collectCertificate takes the answer to a request, if one has come.
func (m *Mirror) collectCertificate() {
	a := &m.certifying
	if len(a.answer) == 0 {
		return
	}
	got := <-a.answer
	a.answer, a.retryAt, m.refusal = nil, time.Time{}, got.err
	if got.err != nil {
		a.retryAt = time.Now().Add(time.Second + a.backoff.Next())
		return
	}
	a.backoff.Reset()
	m.granted, m.grantedAt = got.cert, time.Now()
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
	reply, err := m.opts.Authority.CertifyCompiler(ctx, &pb.CertifyCompilerRequest{Csr: request})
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
