package authority

import (
	"context"
	"errors"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/catalog"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
)

// CheckCRLTTL refuses a lifetime for CRLs that is of no use. Under an hour, a restart
// of the authority or the usual difference between clocks would stop the fleet.
func CheckCRLTTL(ttl time.Duration) error {
	if ttl < time.Hour || ttl > 25*year {
		return errors.New("write a time from 1h to 25y, such as 7d")
	}
	return nil
}

// isShort is true of a --crl-ttl that is shorter than agents are known to get by with.
func isShort(ttl time.Duration) bool { return ttl > 0 && ttl < ca.CRLLifetime }

var (
	unrefreshedCheck = finding.Check{
		Code: "crl-unrefreshed", Level: finding.Warning,
		Fix: "run `fleetpki renew puppet` from a timer on each; a longer --crl-ttl does not reach a copy that is out",
	}
	heldCRLCheck = finding.Check{
		Code: "host-crl-expiry", Level: finding.Fault,
		Fix: "run `fleetpki renew puppet` on each, and see that its timer fires at least twice within --crl-ttl; `fleetpki clean NAME` those that are gone",
	}
)

// crlHolders are the hosts that a short CRL puts at risk.
type crlHolders struct {
	// unknown have never said which CRL they hold, and ending hold one with under a quarter of its life left.
	unknown, ending someHosts
}

func (h *crlHolders) count(ctx context.Context, a *Authority, c Caller) error {
	trust, now := a.Trust(), a.now()
	ttl := trust.Lists[ca.IssuerID(trust.Issuers[0])].TTL
	if !isShort(ttl) {
		return nil
	}
	// A compiler gets its CRLs from its frontend.
	compilers, err := state.Read(ctx, a.db, func(v *state.View) []string { return v.Holders(pb.Role_ROLE_FRONTEND) })
	if err != nil {
		return err
	}
	soon := now.Add(ttl / 4).Unix()
	visit := func(name string, crlEnd int64) {
		if crlEnd != 0 && crlEnd < soon {
			h.ending.add(name)
		} else if crlEnd == 0 && !slices.Contains(compilers, name) {
			h.unknown.add(name)
		}
	}
	if err := a.catalog.EachCRLEnd(ctx, a.readerOf(c), visit); !errors.Is(err, catalog.ErrUnread) {
		return err
	}
	signed := state.Range{States: []pb.State{pb.State_STATE_SIGNED}, Limit: listPage}
	return eachPage(ctx, a.db, signed, (*state.View).Hosts, (*pb.Host).GetName, c.Covers, func(hosts []*pb.Host) error {
		names := make([]string, len(hosts))
		for i, host := range hosts {
			names[i] = host.GetName()
		}
		return a.db.View(ctx, func(v *state.View) error {
			v.PrefetchSeen(pb.Kind_KIND_PUPPET, names)
			for _, host := range hosts {
				visit(host.GetName(), catalog.CRLEnd(v.LastSeen(pb.Kind_KIND_PUPPET, host.GetName(), state.HostIdentity(host)).GetHolding()))
			}
			return nil
		})
	})
}

func (h *crlHolders) findings() (findings []*pb.HealthFinding) {
	if h.unknown.count > 0 {
		findings = append(findings, unrefreshedCheck.Foundf("hosts", "with --crl-ttl an agent stops once its copy of the CRL ends, which Puppet 7 never refreshes and Puppet 8 only daily, "+
			"and these hosts are not known to refresh it: %d, such as %s", h.unknown.count, display.Names(h.unknown.first)))
	}
	if h.ending.count > 0 {
		findings = append(findings, heldCRLCheck.Foundf("hosts", "the CRL that these hosts last reported has ended or soon will, and their agents stop then: %d, such as %s",
			h.ending.count, display.Names(h.ending.first)))
	}
	return findings
}
