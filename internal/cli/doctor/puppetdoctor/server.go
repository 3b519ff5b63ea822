package puppetdoctor

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/doctor"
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

const (
	// pluginsPath is cheap, and every agent has to be allowed to ask for it.
	pluginsPath = "/puppet/v3/file_metadata/plugins?environment=production"
	// maxSkew is less than the two minutes that stop an agent of a CA that does not backdate.
	maxSkew = time.Minute
)

func (e *exam) checkReached(s *server) *doctor.Finding {
	_, notTLS := errors.AsType[tls.RecordHeaderError](s.err)
	switch {
	case notTLS:
		return notPuppet(s, "does not speak TLS"+says("wrong version number"))
	// crypto/tls has no type for this error.
	case s.err != nil && s.leaf() != nil && strings.HasPrefix(s.err.Error(), "tls: invalid signature by the server certificate"):
		return fault("server-key", s.address+" has a private key that does not match its certificate"+says("SSL_connect returned=1 errno=0 state=error: bad signature"),
			append([]string{"On the server, put the matching pair back, then: " + reload, "If that key is lost:"}, reissue(s.leaf())...)...)
	case isAlert(s.err) && s.leaf() != nil:
		return sound("connection", "%s answers, though only to clients with a certificate", s.address)
	case s.err != nil:
		return fault("connection", fmt.Sprintf("cannot reach %s: %s", s.address, s.bundleReply)+says("Request to https://%s/... failed", s.address),
			"Check the name and port: puppet config print server serverport ca_server ca_port",
			"Check the firewall, and on the server: systemctl status puppetserver")
	// A server with a certificate of Puppet's may be a broken compiler, so it gets the other checks first.
	case !s.isPuppet && !e.bundle.anchors(e.serverPath(s)) && !strings.HasPrefix(s.leaf().Issuer.CommonName, "Puppet"):
		return notPuppet(s, "answers none of Puppet's paths")
	default:
		return sound("connection", "%s answers as %s", s.address, s.leaf().Subject)
	}
}

func notPuppet(s *server, why string) *doctor.Finding {
	return fault("not-puppet", s.address+" is no Puppet server: it "+why,
		"Name the host and port that agents dial, usually 8140: puppet config print server serverport")
}

const fixClock = "On whichever host is wrong: timedatectl set-ntp true (Windows: w32tm /resync)"

// checkClock compares with each server that tells the time. It is unknown if none does.
func (e *exam) checkClock(ctx context.Context) (finding *doctor.Finding) {
	for _, s := range e.servers() {
		r := s.bundleReply
		if identity := e.host.identity(); s.usable && s.err != nil && identity != nil {
			r = s.get(ctx, pluginsPath, maxPEMSize, identity) // It answers only clients with a certificate.
		}
		switch {
		case !s.usable:
		case !r.dated:
			finding = cmp.Or(finding, unknown("clock", s.address+" has not told the time, so this host's clock was compared with none",
				"Pass a CA that does: --ca-server CA_HOST:PORT", "Or have the server, or the proxy before it, send a Date header."))
		case r.ahead > maxSkew:
			return fault("clock", fmt.Sprintf("this host's clock is %s behind that of %s", r.ahead.Round(time.Second), s.address)+
				says("is not yet valid, verify time is synchronized")+" of anything signed in that time", fixClock)
		case r.ahead < -maxSkew:
			return fault("clock", fmt.Sprintf("this host's clock is %s ahead of that of %s", -r.ahead.Round(time.Second), s.address)+
				says("has expired, verify time is synchronized")+" of anything that ends in that time", fixClock)
		default:
			finding = sound("clock", "this host and %s agree on the time", s.address)
		}
	}
	if future := e.checkFutureDates(); future != nil {
		return future
	}
	return finding
}

func (e *exam) checkFutureDates() *doctor.Finding {
	future := func(what string, from time.Time, message string) *doctor.Finding {
		return fault("clock", fmt.Sprintf("%s is valid only from %s, so this host's clock is behind, or the CA's was ahead", what, date(from))+message,
			fixClock, "If it was the CA, wait until then, or have that signed again.")
	}
	for _, path := range e.trustedPaths() {
		for _, cert := range path {
			if e.now.Before(cert.NotBefore) {
				message := says("The certificate '%s' is not yet valid, verify time is synchronized", cert.Subject)
				if cert != e.host.leaf() && !cert.IsCA {
					message = saysVerifyFailed("certificate is not yet valid", cert)
				}
				return future("the certificate of "+cert.Subject.String(), cert.NotBefore, message)
			}
		}
		for _, issuer := range e.crlIssuers(path) {
			if crl := e.agentCRLs().of(issuer); crl != nil && e.now.Before(crl.ThisUpdate) {
				return future("the CRL of "+issuer.Subject.String(), crl.ThisUpdate,
					says("The CRL issued by '%s' is not yet valid, verify time is synchronized", issuer.Subject))
			}
		}
	}
	return nil
}

func (e *exam) checkCAAnswers() *doctor.Finding {
	s, enrolled := e.caServer, e.host.bundle != nil && e.host.leaf() != nil
	switch {
	case !s.usable || s.bundle != nil:
		return nil
	case s.bundleReply.status >= http.StatusInternalServerError:
		return fault("ca-server", fmt.Sprintf("the CA at %s is not working: %s", s.address, s.bundleReply), "On the CA: fleetpki status (Puppet Server: systemctl status puppetserver)")
	case e.CAServer == "" && e.host.problem != nil:
		return nil // Whether this host needs a CA here is unknown until its ssldir can be read.
	case e.CAServer == "" && enrolled:
		return sound("ca-server", "%s is a compiler without a CA; pass --ca-server to learn of recent revocations too", s.address)
	case !s.isPuppet && s.err == nil:
		return notPuppet(s, "answers none of Puppet's paths")
	}
	cause := fmt.Sprintf("%s serves no CA (%s), so no agent can enrol there", s.address, s.bundleReply)
	if e.SSLDir != "" && !enrolled {
		cause += ", and " + e.SSLDir + " is not the ssldir of an enrolled host"
	}
	return fault("ca-server", cause+says("CA certificate is missing from the server"),
		"On the agent: puppet config set ca_server CA_HOST --section main (and ca_port, if that is not 8140)",
		"If agents have that setting, pass it here too: --ca-server CA_HOST:PORT")
}

// checkAccess sends a request, because under TLS 1.3 a refused client sees a sound handshake.
func (e *exam) checkAccess(ctx context.Context) *doctor.Finding {
	s, identity := e.server, e.host.identity()
	r := s.get(ctx, pluginsPath, maxPEMSize, identity)
	switch {
	case r.status >= http.StatusBadGateway:
		return fault("compiler", fmt.Sprintf("the compiler behind %s is not answering: %s", s.address, r), "On the server: systemctl status puppetserver")
	case r.err == nil && !r.puppet && !s.isPuppet:
		return notPuppet(s, "has a certificate of the fleet's CA, but answers none of Puppet's paths")
	case identity == nil:
		return nil
	case r.err != nil && r.chain != nil, r.status == http.StatusBadRequest && !r.puppet:
		cause := fmt.Sprintf("%s refuses the certificate of %s (%s): its crl.pem has expired, lacks the CRL of %s or is another CA's, or its ca.pem lacks that CA",
			s.address, e.host.name, r, e.host.leaf().Issuer)
		steps := []string{mirrorCRLs, "To tell which, on the compiler: fleetpki doctor puppet --server " + display.Shell(s.address) + ` --ssldir "$(puppet config print ssldir)"`}
		if e.authority.crls == nil {
			cause += ", or this host is revoked"
			steps = append(steps, "To learn whether this host is revoked, pass --ca-server CA_HOST:PORT")
		}
		return fault("access", cause+says(alertUnknown), steps...)
	case r.err != nil:
		return fault("connection", fmt.Sprintf("%s stopped answering: %s", s.address, r), "On the server: systemctl status puppetserver")
	case r.status == http.StatusForbidden, r.status == http.StatusUnauthorized:
		return fault("access", fmt.Sprintf("%s does not take %s for an agent: %s", s.address, e.host.name, r)+says("Forbidden request"),
			"Behind a frontend or web server, set allow-header-cert-info: true in the compiler's auth.conf; without one, false. Then: "+reload,
			"On the CA, see that the host is not revoked: fleetpki show "+e.host.name)
	// Puppet itself answers 404 only after it has let the client in.
	case r.status == http.StatusOK, r.status == http.StatusNotFound && r.puppet:
		return sound("access", "%s accepts the certificate of %s", s.address, e.host.name)
	case r.status == http.StatusNotFound && s.bundle != nil:
		return nil // It is a CA alone, with no compiler to have access to.
	default:
		return unknown("access", fmt.Sprintf("the answer of %s does not show whether it accepts the certificate of %s: %s", s.address, e.host.name, r),
			"On the server, look for this request in the log of Puppet Server, and of any proxy before it: "+pluginsPath)
	}
}

func (e *exam) checkServerCertificate(s *server) *doctor.Finding {
	leaf, path := s.leaf(), e.serverPath(s)
	if !e.bundle.anchors(path) {
		return e.untrusted(s, path)
	}
	if revoked := revokedIn(path, e.authority.crls, e.host.crls); revoked != nil {
		return fault("server-revoked", fmt.Sprintf("%s uses the revoked certificate %X of %s; agents with an older CRL notice nothing", s.address, revoked.SerialNumber, revoked.Subject)+
			saysVerifyFailed("certificate revoked", revoked), e.replaceCertificate(s, reissue(leaf))...)
	}
	if e.expired(leaf) {
		return fault("server-expiry", fmt.Sprintf("the certificate of %s expired on %s", s.address, date(leaf.NotAfter))+
			saysVerifyFailed("certificate has expired", leaf), e.replaceCertificate(s, reissue(leaf, altNamesFlag(leaf)...))...)
	}
	host, _, _ := net.SplitHostPort(s.address) // It has been dialled, so it is well formed.
	dialled := []string{host}
	if s == e.server {
		dialled = append(dialled, e.AltNames...)
	}
	if lacking := slices.DeleteFunc(dialled, func(name string) bool { return names(leaf, name) }); len(lacking) > 0 {
		expected := append([]string{leaf.Subject.CommonName}, ca.AltNames{DNS: leaf.DNSNames, IPs: leaf.IPAddresses}.Labelled()...)
		return fault("server-name", fmt.Sprintf("the certificate of %s does not name %s", s.address, strings.Join(lacking, ", "))+
			says("Server hostname '%s' did not match server certificate; expected one of %s", lacking[0], strings.Join(expected, ", ")),
			slices.Concat([]string{"Dial one of its names, or add this one (a frontend takes its names from `fleetpki token create --alt-name`):"},
				reissue(leaf, altNamesFlag(leaf, lacking...)...))...)
	}
	return sound("server-certificate", "that of %s is from %s, and lasts until %s", s.address, leaf.Issuer, date(leaf.NotAfter))
}

// names follows Ruby, which falls back on the common name if there are no alt names.
func names(leaf *x509.Certificate, name string) bool {
	if len(leaf.DNSNames) == 0 && len(leaf.IPAddresses) == 0 {
		return strings.EqualFold(leaf.Subject.CommonName, name)
	}
	return leaf.VerifyHostname(name) == nil
}

// altNamesFlag asks for the names that leaf has, and more.
func altNamesFlag(leaf *x509.Certificate, more ...string) []string {
	var all []string
	for _, name := range slices.Concat(ca.AltNames{DNS: leaf.DNSNames, IPs: leaf.IPAddresses}.Plain(), more) {
		if net.ParseIP(name) != nil {
			all = append(all, "IP:"+name)
		} else if ca.CheckAltName(name) == nil {
			all = append(all, name)
		}
	}
	if all == nil {
		return nil
	}
	return []string{"--dns_alt_names", strings.Join(all, ",")}
}

// replaceCertificate returns steps, unless a sound certificate only waits for a reload.
func (e *exam) replaceCertificate(s *server, steps []string) []string {
	path := e.hostPath()
	if s == e.server && e.onServer() && !e.onAnotherCA() && e.bundle.anchors(path) &&
		!path[0].Equal(s.leaf()) && current(path[0], e.now) && revokedIn(path, e.authority.crls, e.host.crls) == nil {
		return []string{"The server has not loaded the newer " + e.host.certFile() + ": " + reload}
	}
	return steps
}

// untrusted tells apart the causes for which the agent has one message.
func (e *exam) untrusted(s *server, path []*x509.Certificate) *doctor.Finding {
	last := top(path)
	if e.host.bundle == nil && s == e.caServer && !s.bundle.related(s.chain) {
		return strayCAService(s)
	}
	if !e.bundle.anchors(pathOf(s.leaf(), e.now, e.bundle, s.chain, e.authority.bundle)) {
		namesake := func(held *x509.Certificate) bool { return ca.SameName(held.RawSubject, last.RawIssuer) }
		if e.authority.bundle != nil || len(path) > 1 || isRoot(last) || s.bundle.related(s.chain) ||
			last.Issuer.CommonName == "Puppet CA: "+last.Subject.CommonName || slices.ContainsFunc(e.bundle, namesake) {
			return e.ownCA(s, path)
		}
		return fault("server-chain", fmt.Sprintf("%s does not send its issuer, %s: an intermediate that this host has yet to learn of, or a CA of the server's own", s.address, last.Issuer)+
			saysUntrusted(path), "To tell which, pass --ca-server CA_HOST:PORT", appendIssuer(s))
	}
	return fault("server-chain", fmt.Sprintf("%s does not send its intermediate, %s, and this host's bundle lacks it too", s.address, last.Issuer)+
		saysUntrusted(path), appendIssuer(s))
}

func appendIssuer(s *server) string {
	return fmt.Sprintf("On the server, append the intermediate from the CA's bundle to certs/%s.pem, then: %s",
		certname(s.leaf()), reload)
}

func (e *exam) ownCA(s *server, path []*x509.Certificate) *doctor.Finding {
	steps := e.replaceCertificate(s, []string{
		turnCAOff,
		"Give it a certificate of the fleet's CA: start `fleetpki frontend --puppet-ssldir DIR` beside it, " +
			"or set its ca_server and run: puppet ssl clean --localca && " + enrol,
		"Then: systemctl restart puppetserver",
	})
	if e.CAServer == "" && s.bundle != nil && !e.onServer() {
		steps = append(steps, "If that server is meant to be the CA, this host is the one that is wrong: run this again with it as --ca-server.")
	}
	return fault("own-ca", fmt.Sprintf("%s has a certificate from its own CA, %s, not from the fleet's. A Puppet Server makes one when it first starts with its CA on",
		s.address, s.leaf().Issuer)+saysUntrusted(path), steps...)
}
