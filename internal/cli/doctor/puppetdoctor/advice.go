package puppetdoctor

import (
	"crypto/x509"
	"fmt"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
)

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
