// Package puppetdoctor finds out why a Puppet agent and a server do not trust
// each other. It reads an ssldir and sends GET requests that any Puppet CA
// answers, then judges what it saw by the rules of a stock agent.
package puppetdoctor

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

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
