package puppetdoctor

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/doctor"
)

// The values of Puppet's certificate_revocation setting.
const (
	RevocationChain = "chain"
	RevocationLeaf  = "leaf"
	RevocationOff   = "false"
)

// Options are the settings of the agent whose view is taken.
type Options struct {
	// Server is HOST:PORT as agents dial it.
	Server string
	// CAServer is HOST:PORT of the CA, if that is not Server.
	CAServer string
	// AltNames are further names by which agents dial Server.
	AltNames []string
	// SSLDir may be empty, for the view of a host that has yet to enrol.
	SSLDir string
	// Name is a valid certname. If it is empty, the ssldir tells.
	Name string
	// Revocation says which CRLs the agent needs. Empty means RevocationChain.
	Revocation string
	// Timeout bounds each request.
	Timeout time.Duration
}

// exam holds what was seen. Its checks return nil if they do not apply.
type exam struct {
	Options
	now  time.Time
	host *host
	// server and caServer are the same, unless the options tell them apart.
	server, caServer *server
	// bundle is what the agent trusts: its own, or else the one that it would fetch.
	bundle pool
	// authority is caServer if that publishes the fleet's CA, and else empty.
	authority *server
	// datesCount is false once the clock is at fault, which puts every date in doubt.
	datesCount bool
	findings   []doctor.Finding
}

// Diagnose returns one finding for each fault, for each check that passed, and for each that
// could not be made. A check that does not apply, or that an earlier finding would mislead, is left out.
func Diagnose(ctx context.Context, opts Options) []doctor.Finding {
	e := &exam{Options: opts, host: readHost(opts.SSLDir, opts.Name), authority: &server{}}
	e.server = visit(ctx, opts.Server, opts.Timeout)
	e.caServer = e.server
	if opts.CAServer != "" && opts.CAServer != opts.Server {
		e.caServer = visit(ctx, opts.CAServer, opts.Timeout)
	}
	e.now = time.Now()
	e.chooseTrust()

	for _, s := range e.servers() {
		s.usable = e.passes(e.checkReached(s))
	}
	e.datesCount = e.passes(e.checkClock(ctx))
	if !e.passes(e.checkCAAnswers()) || !e.passes(e.checkSSLDir()) || e.host.problem != nil || e.bundle == nil ||
		!e.passes(e.checkBundle()) || !e.passes(e.checkCADates()) || !e.passes(e.checkStrength()) {
		return e.findings
	}
	for _, s := range e.servers() {
		s.usable = s.usable && e.passes(e.checkServerCertificate(s))
	}
	if e.onServer() && !e.server.usable {
		return e.findings // This host's files are the server's, whose fault has been named.
	}
	if e.passes(e.checkCAService()) {
		e.passes(e.checkCRLs())
	}
	e.passes(e.checkIdentity(ctx))
	if !slices.ContainsFunc(e.findings, func(f doctor.Finding) bool { return f.Level == doctor.LevelFault }) {
		e.passes(e.checkAccess(ctx))
	}
	return e.findings
}

func (e *exam) chooseTrust() {
	e.bundle = e.host.bundle
	if e.bundle == nil {
		e.bundle = e.caServer.bundle
	}
	if e.bundle.related(e.caServer.bundle) {
		e.authority = e.caServer
	}
}

func (e *exam) servers() []*server { return slices.Compact([]*server{e.server, e.caServer}) }

// onServer reports whether the ssldir is the server's own.
func (e *exam) onServer() bool {
	return e.host.name != "" && e.server.leaf() != nil && e.server.leaf().Subject.CommonName == e.host.name
}

// serverPath is the chain as the agent builds it, which is nil if s showed none.
func (e *exam) serverPath(s *server) []*x509.Certificate {
	return pathOf(s.leaf(), e.now, e.bundle, s.chain)
}

// hostPath uses the bundle alone, as the agent does for its own certificate.
func (e *exam) hostPath() []*x509.Certificate { return pathOf(e.host.leaf(), e.now, e.bundle) }

// trustedPaths are the chains in use that end at the bundle's root.
func (e *exam) trustedPaths() [][]*x509.Certificate {
	return slices.DeleteFunc([][]*x509.Certificate{e.hostPath(), e.serverPath(e.server), e.serverPath(e.caServer)},
		func(path []*x509.Certificate) bool { return !e.bundle.anchors(path) })
}

// passes adds a finding, and reports whether the checks that build on it can go ahead.
func (e *exam) passes(f *doctor.Finding) bool {
	if f == nil {
		return true
	}
	e.findings = append(e.findings, *f)
	return f.Level != doctor.LevelFault
}

func sound(check, format string, args ...any) *doctor.Finding {
	return escaped(doctor.LevelOK, check, fmt.Sprintf(format, args...), nil)
}

func fault(check, cause string, steps ...string) *doctor.Finding {
	return escaped(doctor.LevelFault, check, cause, steps)
}

// unknown is for a check that applies, but could not be made.
func unknown(check, cause string, steps ...string) *doctor.Finding {
	return escaped(doctor.LevelUnknown, check, cause, steps)
}

// escaped keeps each step of the fix on one line, so that no server can add a step of its own.
func escaped(level doctor.Level, check, cause string, steps []string) *doctor.Finding {
	lines := make([]string, len(steps))
	for i, step := range steps {
		lines[i] = display.Text(step)
	}
	return new(level.Found(check, display.Text(cause), lines...))
}

// The steps serve fleets with and without fleetpki, which look alike from a host.
const (
	enrol     = "puppet ssl bootstrap"
	reload    = "systemctl reload puppetserver"
	turnCAOff = "On the compiler, in services.d/ca.cfg, swap the CA service for certificate-authority-disabled-service, " +
		"and move away the directory of: puppet config print cadir --section server"
	mirrorCRLs = "On the compiler, replace crl.pem with the CA's " + caPrefix + "certificate_revocation_list/ca; " +
		"`fleetpki frontend --puppet-ssldir` keeps it current."
	alertUnknown = "sslv3 alert certificate unknown"
)

// says ends a cause with the agent's own message.
func says(format string, args ...any) string {
	return `. The agent says "` + fmt.Sprintf(format, args...) + `"`
}

func saysVerifyFailed(reason string, cert *x509.Certificate) string {
	return says("certificate verify failed [%s for %s]", reason, cert.Subject)
}

func date(t time.Time) string { return t.UTC().Format("2006-01-02 15:04 UTC") }

// certname keeps a name that a server chose out of commands, unless it is a plain certname.
func certname(cert *x509.Certificate) string {
	if ca.CheckName(cert.Subject.CommonName) != nil {
		return "NAME"
	}
	return cert.Subject.CommonName
}

func cleanAtCA(name string) string {
	return fmt.Sprintf("On the CA: fleetpki clean --kind puppet %s (Puppet Server: puppetserver ca clean --certname %[1]s)", name)
}

func enrolAfresh(name string) []string {
	return []string{cleanAtCA(name), "On the host: puppet ssl clean && " + enrol}
}

// reissue gives a server a new key and certificate, with more flags for its request.
func reissue(leaf *x509.Certificate, flags ...string) []string {
	name := certname(leaf)
	return []string{
		cleanAtCA(name),
		"On the server: puppet ssl clean && " + enrol + " " + display.Shell(append(flags, "--waitforcert", "10")...),
		fmt.Sprintf("On the CA: fleetpki sign %s --allow-alt-names (Puppet Server: puppetserver ca sign --certname %[1]s)", name),
		"On the server: " + reload,
	}
}

// replaceBundle does not advise a download, which nothing could verify.
func (h *host) replaceBundle() string {
	return "Copy the CA's bundle (fleetpki: ca.pem in its data directory; Puppet Server: ca_crt.pem in its cadir) over " + display.Shell(h.bundleFile())
}

func (h *host) refetchCRLs() string {
	return "On this host, and each like it: " + display.Shell("rm", "--", h.crlFile()) + " && " + enrol
}
