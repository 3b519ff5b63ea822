package proxy

import (
	"context"
	"os"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/proxy/internal/puppetmirror"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/saltmirror"
)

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
