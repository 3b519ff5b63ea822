package proxy

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/base/version"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/block"
	puppetmirror "github.com/fleetpki/fleetpki/proxy/internal/puppet/mirror"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	saltmirror "github.com/fleetpki/fleetpki/proxy/internal/salt/mirror"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

// component keeps something on this machine in step with the replica. It is
// given a function to call whenever Ready or Amend would give another answer.
type component interface {
	// Run works until ctx ends. An error stops the frontend.
	Run(ctx context.Context) error
	// Observe hears of each update, perhaps before Run starts. It must not block.
	Observe(replica.Update)
	// Ready reports whether its first round of work is done.
	Ready() bool
	// Amend adds its problems to a report, and holds back what it has yet to enforce.
	Amend(*pb.Report)
}

var (
	linkCheck     = finding.Check{Code: "frontend-connection", Level: finding.Fault}
	clockCheck    = finding.Check{Code: "frontend-clock", Level: finding.Fault}
	crlCheck      = finding.Check{Code: "crl-expiry", Level: finding.Fault, Fix: "see that an authority runs and that this frontend reaches it; `fleetpki status` there says what else is wrong"}
	startingCheck = finding.Check{Code: "frontend-starting", Level: finding.Unknown, Fix: "ask again in a moment; if it stays so, read its log"}
)

// health sums up the replica and the components, for load balancers and for the authority.
type health struct {
	name       string
	now        func() time.Time
	replica    *replica.Replica
	blocks     *block.Blocks
	membership *membership
	components []component
	changed    flow.Signal
}

// Ready reports whether this process can serve. An outage of the authority, a master or
// a compiler does not end that. Being revoked does, and so does a disk or a clock that keeps it
// from following, since the replica then stays as it is while the fleet moves on.
func (h *health) Ready() bool {
	return h.started() && !h.replica.Revoked() && !h.stuck() && h.membership.over() == nil
}

func (h *health) stuck() bool { return h.replica.Unwritable() || h.replica.ClockFailure() != nil }

func (h *health) started() bool {
	return h.replica.Present() && !slices.ContainsFunc(h.components, func(c component) bool { return !c.Ready() })
}

// LinkUp reports whether the authority's log is being followed.
func (h *health) LinkUp() bool { return h.replica.Link().Up() }

func (h *health) Changed() <-chan struct{} { return h.changed.Next() }

func (h *health) Report() *pb.Report {
	report := &pb.Report{Revision: h.replica.Revision(), Version: version.String()}
	if trust := h.replica.Trust(); trust != nil {
		report.CrlGeneration, report.BundleDigest, report.CrlsDigest = trust.Generation, trust.Bundle.Digest(), trust.CRLs.Digest()
	}
	// A replica that cannot be read has no digest, and so differs from the authority.
	_ = h.replica.View(context.Background(), func(v *state.View) error {
		report.KeysDigest = v.KeysDigest()
		return nil
	})
	for _, c := range h.components {
		c.Amend(report)
	}
	h.replica.Amend(report)
	return report
}

// Own adds to the report what the authority would find out by itself, if it were there to be asked.
func (h *health) Own() *pb.OwnStatus {
	report := h.Report()
	own := &pb.OwnStatus{Name: h.name, Ready: h.Ready(), Connected: h.LinkUp(), Report: report, Blocks: h.blocks.Statuses(context.Background(), report)}
	clockErr := h.replica.ClockFailure()
	if clockErr != nil {
		own.Findings = append(own.Findings, clockCheck.Found(h.name, clockErr))
	}
	if err := h.replica.LinkFailure(); err != nil {
		if !errors.Is(err, clockErr) {
			own.Findings = append(own.Findings, linkCheck.Found(h.name, err))
		}
	} else if (!h.started() || !h.LinkUp()) && !h.replica.Unwritable() {
		own.Findings = append(own.Findings, startingCheck.Foundf(h.name, "it is still starting"))
	}
	for _, problem := range report.GetProblems() {
		found := proto.CloneOf(problem.GetFinding())
		found.Subject = h.name
		own.Findings = append(own.Findings, found)
	}
	if trust := h.replica.Trust(); trust != nil && report.GetCrlGeneration() < trust.Generation {
		own.Findings = append(own.Findings, finding.Pending.Foundf(h.name, "the newest CRL that it holds is not yet in force on its compiler"))
	}
	if report.SaltRevision != nil && report.GetSaltRevision() < report.GetRevision() {
		own.Findings = append(own.Findings, finding.Pending.Foundf(h.name, "a decision that it holds is not yet in force on its Salt master"))
	}
	own.Findings = append(own.Findings, h.endingCRLs()...)
	finding.Sort(own.GetFindings())
	return own
}

// endingCRLs tells how long the fleet can outlive the authority, once that time is running out.
func (h *health) endingCRLs() (findings []*pb.HealthFinding) {
	trust := h.replica.Trust()
	if trust == nil {
		return nil
	}
	for _, issuer := range trust.Issuers {
		if list := trust.Lists[ca.IssuerID(issuer)]; list.EndsSoon(h.now()) {
			findings = append(findings, crlCheck.Foundf(h.name, "its CRL of %q ends on %s, and agents and compilers that hold it stop then",
				issuer.Subject.CommonName, list.NextUpdate.UTC().Format(time.RFC3339)))
		}
	}
	return findings
}

// awaitReady reports false if ctx ended first.
func (h *health) awaitReady(ctx context.Context) bool {
	for {
		changed := h.Changed()
		if h.started() && !h.stuck() {
			return true
		}
		if !worker.Await(ctx, changed) {
			return false
		}
	}
}

// abandoned stands in for the mirrors that this frontend once kept and was now
// started without, as after a lost config file. Their masters hear of no
// revocation, so none may count as enforced.
type abandoned struct {
	// Each is nil unless that mirror was left out.
	salt, puppet *pb.Problem
}

var abandonedCheck = finding.Check{Code: "mirror-left-out", Level: finding.Fault, Hold: finding.Blocks}

func findAbandoned(config Config) *abandoned {
	check := func(kind pb.ProblemKind, setting, flag, ledger string) *pb.Problem {
		if _, err := os.Lstat(ledger); setting != "" || err != nil {
			return nil
		}
		problem := abandonedCheck.Problem(kind, errkind.WithFix("pass the flag again, or if that master is gone, remove "+ledger+" and restart",
			"it was started without %s, so the master that it used to keep in step gets no revocations", flag))
		config.Logger.Warn("a mirror was left out", "problem", problem.GetText())
		return problem
	}
	return &abandoned{
		salt:   check(pb.ProblemKind_PROBLEM_KIND_SALT_MIRROR, config.SaltPKIDir+config.SaltConfig, "--salt-pki-dir or --salt-config", saltmirror.LedgerPath(config.Dir)),
		puppet: check(pb.ProblemKind_PROBLEM_KIND_PUPPET_MIRROR, config.PuppetSSLDir, "--puppet-ssldir", puppetmirror.LedgerPath(config.Dir)),
	}
}

func (*abandoned) Run(context.Context) error { return nil }

func (*abandoned) Observe(replica.Update) {}

func (*abandoned) Ready() bool { return true }

// CheckStopped fails for a master that the frontend no longer looks at.
func (a *abandoned) CheckStopped(context.Context) error {
	if a.salt != nil || a.puppet != nil {
		return errors.New("a master or compiler that it used to keep in step was left out of its settings")
	}
	return nil
}

func (a *abandoned) Amend(report *pb.Report) {
	if a.salt != nil {
		report.SaltRevision = new(uint64)
		report.Problems = append(report.Problems, a.salt)
	}
	if a.puppet != nil {
		report.CrlGeneration = 0
		report.Problems = append(report.Problems, a.puppet)
	}
}

// answerLocally tells whoever connects to the socket in the frontend's directory
// how the frontend is, and hangs up. That is how `status` and `doctor` work there
// without the authority. Only the frontend's user can enter that directory.
func answerLocally(ctx context.Context, config Config, h *health) {
	path := datadir.Dir(config.Dir).StatusSocket()
	// This process holds the directory's lock, so a socket there is a dead one's.
	err := os.Remove(path)
	var port net.Listener
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		port, err = (&net.ListenConfig{}).Listen(ctx, "unix", path)
	}
	for durable.IsFull(err) && flow.Sleep(ctx, time.Second) {
		port, err = (&net.ListenConfig{}).Listen(ctx, "unix", path)
	}
	if err != nil {
		config.Logger.Warn("`fleetpki status` will not work with this frontend's --dir", "cause", err, "fix", "give it a directory on a local disk, with a path of under 90 characters")
		return
	}
	defer port.Close()
	defer context.AfterFunc(ctx, func() { _ = port.Close() })()
	for ctx.Err() == nil {
		conn, err := port.Accept()
		if err != nil {
			flow.Sleep(ctx, time.Second)
			continue
		}
		// A reply that is cut short is the asker's to report.
		reply, _ := proto.Marshal(h.Own())
		_ = conn.SetDeadline(time.Now().Add(time.Second))
		_, _ = conn.Write(reply)
		_ = conn.Close()
	}
}
