package authority

import (
	"cmp"
	"fmt"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// The warnings of an expiry come early, because agents must fetch a successor before the end.
const caWarning, crlWarning = 2 * year, year

func expiryWarnings(trust *state.Trust, now time.Time) []*pb.Warning {
	var warnings []*pb.Warning
	for _, cert := range trust.Chain.Certificates() {
		id, name := ca.IssuerID(cert), cert.Subject.CommonName
		if cert.NotAfter.Sub(now) < caWarning {
			warnings = append(warnings, &pb.Warning{
				Kind:  pb.WarningKind_WARNING_KIND_CA_EXPIRY,
				Cause: fmt.Sprintf("the CA %q ends on %s, and every certificate under it with it", name, cert.NotAfter.Format(time.DateOnly)),
				Fix:   "run `fleetpki ca extend`",
			})
		}
		fix := "get a newer one from that CA, and run `fleetpki ca crl FILE`"
		if signer.IssuesLeaves(trust, id) {
			fix = "the authority's log says why it cannot sign a new one"
		} else if cert == trust.Chain.Root() {
			fix = "run `fleetpki ca extend` with the root's key, or `fleetpki ca crl FILE` with a newer one"
		}
		if end := trust.Lists[id].NextUpdate; !end.IsZero() && end.Sub(now) < crlWarning {
			warnings = append(warnings, &pb.Warning{
				Kind:  pb.WarningKind_WARNING_KIND_CRL_EXPIRY,
				Cause: fmt.Sprintf("the CRL of %q ends on %s, and agents that hold it stop then", name, end.Format(time.DateOnly)),
				Fix:   fix,
			})
		}
	}
	return warnings
}

func (a *Authority) policyWarnings() (warnings []*pb.Warning) {
	autosign, lists := a.settings().autosign, a.loadSaltLists()
	if autosign.SignsAll() {
		warnings = append(warnings, &pb.Warning{
			Kind:  pb.WarningKind_WARNING_KIND_AUTOSIGN_ALL,
			Cause: "autosign is true, so whoever can reach the CA gets a certificate",
			Fix:   "outside a closed network, use a pattern file or a policy program",
		})
	}
	for _, err := range autosign.Problems() {
		warnings = append(warnings, fileWarning("", err))
	}
	if err := lists.autosign.Problem; err != nil {
		warnings = append(warnings, fileWarning("--salt-autosign: ", err))
	}
	if err := lists.autoreject.Problem; err != nil {
		warnings = append(warnings, fileWarning("no Salt key is autosigned while --salt-autoreject has a fault: ", err))
	}
	return warnings
}

func fileWarning(prefix string, err error) *pb.Warning {
	cause, fix := errkind.CauseAndFix(err)
	return &pb.Warning{Kind: pb.WarningKind_WARNING_KIND_POLICY_FILE, Cause: prefix + cause, Fix: cmp.Or(fix, "see that the authority's user can read that file")}
}
