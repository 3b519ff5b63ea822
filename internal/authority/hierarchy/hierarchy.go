package hierarchy

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/cluster"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/feed"
	"github.com/fleetpki/fleetpki/internal/authority/owncert"
	"github.com/fleetpki/fleetpki/internal/authority/ownnames"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Hierarchy changes and describes the CAs of an authority. It is safe for concurrent use.
type Hierarchy struct {
	dir      datadir.Dir
	db       *state.DB
	clock    *commit.Clock
	commit   *commit.Committer
	keys     *signer.Keyring
	signer   *signer.Signer
	feed     *feed.Feed
	listener *owncert.Listener
	cluster  *cluster.Cluster
	// renewalGrace gives for how long a host's certificate that has ended still renews.
	renewalGrace func() time.Duration
	// marking keeps a step and the maintenance that follows it from both going through the hosts.
	marking sync.Mutex
}

// New returns the hierarchy in the store that m commits to.
func New(dir datadir.Dir, m *commit.Committer, keys *signer.Keyring, s *signer.Signer, f *feed.Feed, l *owncert.Listener, c *cluster.Cluster, renewalGrace func() time.Duration) *Hierarchy {
	return &Hierarchy{dir: dir, db: m.DB, clock: m.Clock, commit: m, keys: keys, signer: s, feed: f, listener: l, cluster: c, renewalGrace: renewalGrace}
}

func holdsRootKey(trust *state.Trust) bool {
	return trust.IssuesLeaves(ca.IssuerID(trust.Chain.Root()))
}

// Chain returns the CA certificates.
func (h *Hierarchy) Chain(ctx context.Context, c commit.Caller) (*pb.Chain, error) {
	if err := c.RequireReader(); err != nil {
		return nil, err
	}
	chain, err := state.Read(ctx, h.db, (*state.View).Chain)
	if chain != nil {
		chain.EarlyHosts = covered(c, chain.GetEarlyHosts())
	}
	return chain, err
}

func covered(c commit.Caller, names []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !c.Covers(name) })
}

// Describe tells of the chain, and of what holds a rotation up.
func (h *Hierarchy) Describe(ctx context.Context, c commit.Caller, withHosts bool) (*pb.CADescription, error) {
	if err := c.RequireReader(); err != nil {
		return nil, err
	}
	trust := h.db.Trust()
	r := rotationOf(trust)
	if r.new != nil && !slices.Contains(h.signer.SignsFor(), ca.IssuerID(r.new)) {
		h.signer.CheckKeys(ctx) // It may have been published only a moment ago.
	}
	d := &pb.CADescription{
		Chain: chainRecord(trust.Bundle.PEM, trust.Issuers...), Issuers: IssuerStatuses(trust),
		Stage: r.stage, Warnings: ExpiryWarnings(trust, h.clock.Now()),
	}
	d.Chain.Succession, d.Chain.EarlyHosts = rawCertificates(trust.Succession), covered(c, trust.EarlyHosts)
	if !holdsRootKey(trust) {
		d.RootCrl = trust.Lists[ca.IssuerID(trust.Chain.Root())].Raw()
	}
	if r.stage == pb.Stage_STAGE_STEADY {
		return d, nil
	}
	concerned := everyHost
	if !withHosts {
		concerned = nil
	}
	n, err := h.takeCensus(ctx, c, trust, concerned)
	if err != nil {
		return nil, err
	}
	d.Dependents, d.Lagging, d.Unknown, d.Unconfirmed = n.onOld, n.lagging, n.unknown, n.unconfirmed
	if d.NewKeyInToken = custody.KeyInToken(h.dir, ca.IssuerID(r.new)); r.stage == pb.Stage_STAGE_PUBLISHED {
		d.OnNew = n.onNew
	}
	return d, h.db.View(ctx, func(v *state.View) error {
		d.Stragglers, d.Authorities = h.behindRotation(v, trust), h.authoritiesBehind(v, r.new, r.stage == pb.Stage_STAGE_ACTIVATED)
		return nil
	})
}

// IssuerStatuses describes each CA of the chain, and its CRL.
func IssuerStatuses(trust *state.Trust) []*pb.IssuerStatus {
	var statuses []*pb.IssuerStatus
	for _, cert := range trust.Chain.Certificates() {
		id := ca.IssuerID(cert)
		list := trust.Lists[id]
		status := &pb.IssuerStatus{
			Id: id, Subject: cert.Subject.CommonName, KeyType: string(ca.KeyTypeOf(cert.PublicKey)),
			Root: id == ca.IssuerID(trust.Chain.Root()), Active: cert == trust.Issuers[0],
			NotAfter: timestamppb.New(cert.NotAfter), CrlNextUpdate: timestamppb.New(list.NextUpdate),
			Revoked: uint32(list.Revoked), //nolint:gosec // The length of a list that fits in memory.
		}
		if list.TTL > 0 {
			status.CrlTtl = durationpb.New(list.TTL)
		}
		if list.Number != nil {
			status.CrlNumber = list.Number.String()
		}
		statuses = append(statuses, status)
	}
	return statuses
}

// caWarning is early, because agents must fetch a successor before the end.
const caWarning = 2 * 365 * 24 * time.Hour

// ExpiryWarnings tells of the CAs and CRLs that end soon.
func ExpiryWarnings(trust *state.Trust, now time.Time) []*pb.Warning {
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
		if trust.IssuesLeaves(id) {
			fix = "the authority's log says why it cannot sign a new one"
		} else if cert == trust.Chain.Root() {
			fix = "run `fleetpki ca extend` with the root's key, or `fleetpki ca crl FILE` with a newer one"
		}
		if list := trust.Lists[id]; list.EndsSoon(now) {
			warnings = append(warnings, &pb.Warning{
				Kind:  pb.WarningKind_WARNING_KIND_CRL_EXPIRY,
				Cause: fmt.Sprintf("the CRL of %q ends on %s, and agents that hold it stop then", name, list.NextUpdate.UTC().Format(time.RFC3339)),
				Fix:   fix,
			})
		}
	}
	return warnings
}

var (
	weakCACheck  = finding.Check{Code: "ca-weak", Level: finding.Fault}
	crlSignCheck = finding.Check{Code: "ca-crl-sign", Level: finding.Fault, Fix: "have it signed again with cRLSign and the same serial, and give that to `fleetpki ca extend --chain FILE`"}
	namesCheck   = finding.Check{Code: "name-constraints", Level: finding.Warning}
)

// Findings tells what is wrong with the CAs that have hosts, which during a rotation are two.
func (h *Hierarchy) Findings(v *state.View, trust *state.Trust) (findings []*pb.HealthFinding) {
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
	check.Fix = "list only names that the CA allows, and one at least, in " + h.dir.Names() + ", and restart the authority"
	if left := NamesLeftOut(trust, ownnames.Asked(h.listener.Names)); left != "" {
		findings = append(findings, check.Foundf(commit.OwnSubject, "%s", left))
	} else if len(ownnames.Subject(trust.Chain, trust.Issuers[0], h.listener.Names).AltNames.DNS) == 0 {
		findings = append(findings, check.Foundf(commit.OwnSubject, "the CA's name constraints allow none of its host names, so agents can reach only frontends"))
	}
	return append(findings, frontendNameFindings(v, trust, h.clock.Now())...)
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
		if left := NamesLeftOut(trust, append([]string{name}, live[0].GetGrant().GetAltNames()...)); left != "" {
			findings = append(findings, check.Foundf(name, "%s", left))
		}
	}
	return findings
}

// NamesLeftOut says which of a server's names its certificate cannot have, if any.
func NamesLeftOut(trust *state.Trust, names []string) string {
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
