package authority

import (
	"cmp"
	"crypto/x509"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/ownnames"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
)

var (
	weakCACheck  = finding.Check{Code: "ca-weak", Level: finding.Fault}
	crlSignCheck = finding.Check{Code: "ca-crl-sign", Level: finding.Fault, Fix: "have it signed again with cRLSign and the same serial, and give that to `fleetpki ca extend --chain FILE`"}
	namesCheck   = finding.Check{Code: "name-constraints", Level: finding.Warning}
)

// caFindings tells what is wrong with the CAs that have hosts, which during a rotation are two.
func (a *Authority) caFindings(trust *state.Trust) (findings []*pb.HealthFinding) {
	for _, issuer := range trust.Issuers {
		findings = append(findings, WeakCAFindings(trust.Chain, issuer)...)
	}
	slices.SortFunc(findings, func(x, y *pb.HealthFinding) int { return cmp.Compare(x.GetCause(), y.GetCause()) })
	findings = slices.CompactFunc(findings, func(x, y *pb.HealthFinding) bool { return x.GetCause() == y.GetCause() })
	for _, cert := range trust.Chain.Certificates() {
		if !ca.SignsCRLs(cert) {
			findings = append(findings, CRLSignFinding(cert))
		}
	}
	check := namesCheck
	check.Fix = "list only names that the CA allows, and one at least, in " + a.dir.Names() + ", and restart the authority"
	if left := namesLeftOut(trust, ownnames.Asked(a.names)); left != "" {
		findings = append(findings, check.Foundf(commit.OwnSubject, "%s", left))
	} else if len(ownnames.Subject(trust.Chain, trust.Issuers[0], a.names).AltNames.DNS) == 0 {
		findings = append(findings, check.Foundf(commit.OwnSubject, "the CA's name constraints allow none of its host names, so agents can reach only frontends"))
	}
	return findings
}

// frontendNameFindings tells of the frontends whose tokens gave them names that no certificate can have.
func frontendNameFindings(v *state.View, trust *state.Trust, now time.Time) (findings []*pb.HealthFinding) {
	check := namesCheck
	check.Fix = "if agents dial such a name, give them one that the CA allows; then have the frontend join again with a --replace token for those alone"
	for _, name := range v.Holders(pb.Role_ROLE_FRONTEND) {
		live := slices.DeleteFunc(v.LiveCertificates(pb.Role_ROLE_FRONTEND, name, now), (*pb.Issuance).GetListener)
		if len(live) == 0 {
			continue
		}
		if left := namesLeftOut(trust, append([]string{name}, live[0].GetGrant().GetAltNames()...)); left != "" {
			findings = append(findings, check.Foundf(name, "%s", left))
		}
	}
	return findings
}

// namesLeftOut says which of a server's names its certificate cannot have, if any.
func namesLeftOut(trust *state.Trust, names []string) string {
	left := trust.Chain.Forbidden(trust.Issuers[0], ca.SortAltNames(names)).Plain()
	if len(left) == 0 {
		return ""
	}
	return "the CA's name constraints do not allow " + strings.Join(left, ", ") + ", so its server certificate leaves that out"
}

// CRLSignFinding is for a CA that may not sign CRLs.
func CRLSignFinding(cert *x509.Certificate) *pb.HealthFinding {
	return crlSignCheck.Foundf(commit.OwnSubject, "the key usage of the CA %q leaves out cRLSign, so agents refuse its CRLs", cert.Subject.CommonName)
}

// WeakCAFindings names what current versions of OpenSSL and Java refuse on the path of a CA.
func WeakCAFindings(chain *ca.Chain, signer *x509.Certificate) (findings []*pb.HealthFinding) {
	path := chain.Path(signer)
	for i, cert := range path {
		check, name, isRoot := weakCACheck, cert.Subject.CommonName, i == len(path)-1
		switch {
		case ca.WeakKey(cert):
			if check.Fix = "move to a new intermediate with `fleetpki ca rotate publish`, `activate` and `retire`"; isRoot {
				check.Fix = "a root cannot be replaced, so make a new CA with `fleetpki init` in another --dir, and enrol the hosts there"
			}
			findings = append(findings, check.Foundf(commit.OwnSubject, "the CA %q has a key of type %s, which current agents refuse as too weak", name, ca.KeyTypeOf(cert.PublicKey)))
		case !isRoot && ca.SignedWithSHA1(cert):
			if check.Fix = "have it signed again with `fleetpki ca extend`"; i > 0 {
				check.Fix = "have the CA above it sign it again with the same serial, and give that to `fleetpki ca extend --chain FILE`"
			}
			findings = append(findings, check.Foundf(commit.OwnSubject, "the CA %q is signed with SHA-1, which current agents refuse below the root", name))
		case isRoot && !ca.PointsAt(cert, cert):
			check.Fix = "have it signed again without that extension, and give that to `fleetpki ca extend --chain FILE`"
			findings = append(findings, check.Foundf(commit.OwnSubject, "the authority key identifier of the root %q names another certificate, so agents find no root", name))
		case isRoot && ca.FalselySigned(cert):
			check.Fix = "have it signed again with `fleetpki ca extend`"
			findings = append(findings, check.Foundf(commit.OwnSubject, "the signature on the root %q is not its own key's, so agents refuse it", name))
		}
	}
	return findings
}
