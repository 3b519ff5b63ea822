package proxy

import (
	"context"
	"fmt"
	"os"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/proxy/internal/puppetmirror"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/saltmirror"
)

// abandoned stands in for the mirrors that this frontend once kept and was now
// started without, as after a lost config file. Their masters hear of no
// revocation, so none may count as enforced.
type abandoned struct {
	// Each is the problem to report, or empty.
	salt, puppet string
}

func findAbandoned(config Config) *abandoned {
	check := func(setting, flag, ledger string) string {
		if _, err := os.Lstat(ledger); setting != "" || err != nil {
			return ""
		}
		problem := fmt.Sprintf("it was started without %s, so the master that it used to keep in step gets no revocations; pass the flag again, or if that master is gone, remove %s and restart", flag, ledger)
		config.Logger.Warn("a mirror was left out", "problem", problem)
		return problem
	}
	return &abandoned{
		salt:   check(config.SaltPKIDir+config.SaltConfig, "--salt-pki-dir or --salt-config", saltmirror.LedgerPath(config.Dir)),
		puppet: check(config.PuppetSSLDir, "--puppet-ssldir", puppetmirror.LedgerPath(config.Dir)),
	}
}

func (*abandoned) Run(context.Context) error { return nil }

func (*abandoned) Observe(replica.Update) {}

func (*abandoned) Ready() bool { return true }

func (a *abandoned) Amend(report *pb.Report) {
	if a.salt != "" {
		report.SaltRevision = new(uint64)
		report.Problems = append(report.Problems, &pb.Problem{Kind: pb.ProblemKind_PROBLEM_KIND_SALT_MIRROR, Text: a.salt})
	}
	if a.puppet != "" {
		report.CrlGeneration = 0
		report.Problems = append(report.Problems, &pb.Problem{Kind: pb.ProblemKind_PROBLEM_KIND_PUPPET_MIRROR, Text: a.puppet})
	}
}
