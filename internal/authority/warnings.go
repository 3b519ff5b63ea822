package authority

import (
	"fmt"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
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
