package hierarchy

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	// holderPage is how many hosts one transaction reads or changes.
	holderPage        = 500
	maxDependentNames = 10_000
	namesInRefusal    = 10
	// latestEvents is how much of a member's history is searched for its latest certificate.
	latestEvents = 32
)

// memberRoles are those of fleetpki's own certificates, which have few holders.
var memberRoles = []pb.Role{pb.Role_ROLE_AUTHORITY, pb.Role_ROLE_FRONTEND, pb.Role_ROLE_ADMIN}

// Judge tells where hosts stand with the CAs, by the time and the frontends of when it was made.
type Judge struct {
	trust *state.Trust
	now   time.Time
	grace time.Duration
	// frontends has the name of each, and whether it says that it keeps a compiler's ssldir.
	frontends map[string]bool
}

// Judge returns one for a listing or a census.
func (h *Hierarchy) Judge(v *state.View) Judge {
	j := Judge{trust: h.db.Trust(), now: h.clock.Earliest(), grace: h.renewalGrace(), frontends: map[string]bool{}}
	for _, status := range h.feed.Statuses(v) {
		j.frontends[status.GetName()] = status.GetReport().GetKeepsSsldir()
	}
	return j
}

// counts reports whether a host could still come with a certificate, if only to renew it.
func (j Judge) counts(i *pb.Issuance) bool {
	ended := i.GetGrantedUntil() != nil && j.now.After(i.GetGrantedUntil().AsTime())
	return state.IsLive(i, j.now) || !ended && state.IsLive(i, j.now.Add(-j.grace))
}

// serialsOnly returns the live certificates of a name that has no signed host to stand for them.
func (j Judge) serialsOnly(holder state.Holder) []*pb.Issuance {
	if state.HostState(holder.Host) == pb.State_STATE_SIGNED {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(holder.Issued), func(i *pb.Issuance) bool { return !state.IsLive(i, j.now) })
}

// mirrored reports whether a frontend answers for a host. An earlier release does not say that it
// keeps an ssldir, and is known by the certificate that it obtained.
func (j Judge) mirrored(name string, served *pb.Issuance) bool {
	says, isFrontend := j.frontends[name]
	return says || isFrontend && served.GetForFrontend()
}

// Readiness tells whether a host could verify what any of the issuers signs.
func (j Judge) Readiness(holder state.Holder) pb.Readiness {
	served, holding := holder.Served, holder.Seen.GetHolding()
	lacks := func(issuer *x509.Certificate) bool {
		id := ca.IssuerID(issuer)
		return !slices.ContainsFunc(holding.GetCas(), func(held *pb.HeldCA) bool { return held.GetId() == id })
	}
	switch {
	case len(j.serialsOnly(holder)) > 0:
		return pb.Readiness_READINESS_UNKNOWN
	case !j.counts(served):
		return pb.Readiness_READINESS_UNSPECIFIED
	case j.mirrored(holder.Name, served):
		return pb.Readiness_READINESS_MIRRORED
	case holding == nil:
		return pb.Readiness_READINESS_UNKNOWN
	case slices.ContainsFunc(j.trust.Issuers, lacks):
		return pb.Readiness_READINESS_LAGGING
	default:
		return pb.Readiness_READINESS_READY
	}
}

// dependence tells whether the end of a CA would cut a host off, or else whether nobody knows. A certificate
// that was issued may never have arrived, so only the host's word, or its use of that, shows that it has moved.
func (j Judge) dependence(holder state.Holder, issuerID string) (depends, unconfirmed bool) {
	under := func(i *pb.Issuance) bool { return i.GetIssuerId() == issuerID && j.counts(i) }
	served, holding := holder.Served, holder.Seen.GetHolding()
	switch {
	case state.HostState(holder.Host) != pb.State_STATE_SIGNED:
		return slices.ContainsFunc(j.serialsOnly(holder), under), false
	case under(served):
		return true, false
	case !j.counts(served) || j.mirrored(holder.Name, served):
		return false, false
	case holding != nil:
		return holding.GetIssuerId() == issuerID, false
	default:
		return false, slices.ContainsFunc(holder.Issued, under) && holder.Seen.GetShownIssuerId() != served.GetIssuerId()
	}
}

// Unmoved reports whether a host would hold up the end of the issuer that does not sign.
func (j Judge) Unmoved(holder state.Holder) bool {
	if len(j.trust.Issuers) < 2 {
		return false
	}
	depends, unconfirmed := j.dependence(holder, ca.IssuerID(j.trust.Issuers[1]))
	return depends || unconfirmed
}

// census is where the fleet stands in a rotation. Its size does not grow with the fleet.
type census struct {
	// chain is the one that it was taken under.
	chain            *ca.Chain
	lagging, unknown *pb.Dependents
	// onOld and onNew are those whom the end of each CA would cut off, by role.
	onOld, onNew []*pb.Dependents
	// unconfirmed are the hosts that may still be on the CA that does not sign.
	unconfirmed *pb.Dependents
}

func hostTally() *pb.Dependents { return &pb.Dependents{Role: pb.Role_ROLE_AGENT} }

func count(d *pb.Dependents, name string) {
	if d.Count++; d.GetCount() <= maxDependentNames {
		d.Names = append(d.Names, name)
	}
}

// takeCensus counts the holders that c may see. It takes long in a large fleet, so it holds no lock.
// Readiness is counted only for the hosts that concern the step. Without concerned, no host is read.
func (h *Hierarchy) takeCensus(ctx context.Context, c commit.Caller, trust *state.Trust, concerned func(state.Holder) bool) (*census, error) {
	r := rotationOf(trust)
	n := &census{chain: trust.Chain, lagging: hostTally(), unknown: hostTally(), unconfirmed: hostTally()}
	oldID, newID := ca.IssuerID(r.old), ca.IssuerID(r.new)
	var judge Judge
	if err := h.db.View(ctx, func(v *state.View) error {
		if judge = h.Judge(v); !c.Limited() {
			n.onOld, n.onNew = h.membersOn(v, oldID), h.membersOn(v, newID)
		}
		return nil
	}); err != nil {
		return nil, err
	}
	if concerned == nil {
		return n, nil
	}
	on, idle := map[string]*pb.Dependents{oldID: hostTally(), newID: hostTally()}, ca.IssuerID(trust.Issuers[1])
	err := h.eachHolderPage(ctx, func(page []state.Holder) error {
		for _, holder := range page {
			if !c.Covers(holder.Name) {
				continue
			}
			if tally := map[pb.Readiness]*pb.Dependents{
				pb.Readiness_READINESS_LAGGING: n.lagging, pb.Readiness_READINESS_UNKNOWN: n.unknown,
			}[judge.Readiness(holder)]; tally != nil && concerned(holder) {
				count(tally, holder.Name)
			}
			for id, tally := range on {
				if depends, unconfirmed := judge.dependence(holder, id); depends {
					count(tally, holder.Name)
				} else if unconfirmed && id == idle {
					count(n.unconfirmed, holder.Name)
				}
			}
		}
		return nil
	})
	n.onOld, n.onNew = withoutEmpty(append(n.onOld, on[oldID])), withoutEmpty(append(n.onNew, on[newID]))
	return n, err
}

func everyHost(state.Holder) bool { return true }

func withoutEmpty(tallies []*pb.Dependents) []*pb.Dependents {
	return slices.DeleteFunc(tallies, func(d *pb.Dependents) bool { return d.GetCount() == 0 })
}

// eachHolderPage reads the hosts one short transaction at a time. None is open during visit.
func (h *Hierarchy) eachHolderPage(ctx context.Context, visit func([]state.Holder) error) error {
	return state.EachPage(ctx, h.db, state.Range{Limit: holderPage}, (*state.View).HostHolders, func(held state.Holder) string { return held.Name }, visit)
}

// membersOn returns the authorities, frontends and admins that call, or answer, with a certificate of one CA.
func (h *Hierarchy) membersOn(v *state.View, issuerID string) (all []*pb.Dependents) {
	for _, role := range memberRoles {
		d := &pb.Dependents{Role: role}
		for _, name := range slices.Collect(v.HoldersUnder(role, issuerID)) {
			live := v.LiveCertificates(role, name, h.clock.Now())
			if latestIssuer(v, name, live, false) == issuerID || latestIssuer(v, name, live, true) == issuerID {
				count(d, name)
			}
		}
		all = append(all, d)
	}
	return all
}

// latestIssuer returns the CA of a member's latest certificate for calling or for answering, if that is known. After a
// rotation was taken back, a member has live ones of both CAs, and only the log orders those of one second.
func latestIssuer(v *state.View, name string, live []*pb.Issuance, listener bool) string {
	live = slices.DeleteFunc(slices.Clone(live), func(i *pb.Issuance) bool { return i.GetListener() != listener })
	if len(live) == 0 {
		return ""
	}
	if !slices.ContainsFunc(live, func(i *pb.Issuance) bool { return i.GetIssuerId() != live[0].GetIssuerId() }) {
		return live[0].GetIssuerId()
	}
	if name == "" {
		return "" // These are of several authorities, each of which says for itself what it serves under.
	}
	for _, item := range slices.Backward(v.History(name, latestEvents)) {
		if i := slices.IndexFunc(live, func(i *pb.Issuance) bool { return state.FormatSerial(i.GetSerial()) == item.GetEvent().GetSerial() }); i >= 0 {
			return live[i].GetIssuerId()
		}
	}
	return slices.MaxFunc(live, func(x, y *pb.Issuance) int { return x.GetNotBefore().AsTime().Compare(y.GetNotBefore().AsTime()) }).GetIssuerId()
}

// someOf gives the first few names, or of authorities, which have none here, the count.
func someOf(d *pb.Dependents) string {
	if d.GetRole() == pb.Role_ROLE_AUTHORITY {
		return fmt.Sprint(d.GetCount())
	}
	return strings.Join(display.Few(d.GetNames(), namesInRefusal, int(d.GetCount())), ", ") //nolint:gosec // A count of records.
}

func listDependents(dependents []*pb.Dependents) string {
	var parts []string
	for _, d := range dependents {
		parts = append(parts, datadir.RoleName(d.GetRole())+": "+someOf(d))
	}
	return strings.Join(parts, "; ")
}
