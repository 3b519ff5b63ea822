package replica

import (
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/datadir"
	"github.com/fleetpki/fleetpki/internal/errkind"
	"github.com/fleetpki/fleetpki/internal/finding"
	"github.com/fleetpki/fleetpki/internal/keyfile"
)

// maxReported bounds the bytes of losses in a report.
const maxReported = 256 << 10

const lostHistory = pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY

// What a restore can leave behind.
var (
	heldCRLCheck       = finding.Check{Code: "restore-crl", Level: finding.Fault, Hold: finding.Blocks}
	revivedCheck       = finding.Check{Code: "restore-retired-ca", Level: finding.Fault, Fix: "finish the rotation again, up to `fleetpki ca rotate retire`"}
	retiredUnreadCheck = finding.Check{Code: "restore-retired-ca", Level: finding.Unknown, Fix: "put that file back from a backup, or remove it if no rotation was undone"}
)

// Amend adds to a report what a restored authority has to know. It comes last.
func (r *Replica) Amend(report *pb.Report) {
	if problem := r.writeFailure.Load(); problem != nil {
		report.Problems = slices.Insert(report.Problems, 0, proto.CloneOf(problem))
	}
	h, trust := r.holdover.Load(), r.Trust()
	size := 0
	for _, loss := range h.GetLosses() {
		if size += proto.Size(loss); size > maxReported {
			report.MoreLosses++
		} else {
			report.Losses = append(report.Losses, loss)
		}
	}
	if r.changing.Load() {
		// Progress in one history is none in another.
		report.Revision, report.CrlGeneration = 0, 0
	}
	if trust == nil {
		return
	}
	if len(h.GetLeftEpochIds()) > 0 {
		report.Problems = append(report.Problems, r.revivedCAs(trust.Chain)...)
	}
	report.CrlGenerationSeen, report.CrlNumbers = trust.Generation, map[string][]byte{}
	for _, cert := range trust.Chain.Certificates() {
		id := ca.IssuerID(cert)
		if number := trust.Lists[id].Number; number != nil {
			report.CrlNumbers[id] = number.Bytes()
		}
		if h.lists[id] == nil {
			continue
		}
		report.CrlGenerationSeen = trust.Generation + 1 // The replica's own set is one ahead of what is served.
		fix := "give the authority the newer one with `fleetpki ca crl FILE`, or if the restore brought back a retired CA, repeat the rotation with --force up to `fleetpki ca rotate retire`"
		if slices.ContainsFunc(trust.Issuers, cert.Equal) {
			report.CrlGeneration, fix = 0, "run `fleetpki settle`, since no new revocation reaches its CRL until each lost one is settled"
		}
		report.Problems = append(report.Problems, heldCRLCheck.Problem(lostHistory, errkind.WithFix(fix, "it serves the CRL of %q from before the restore", cert.Subject.CommonName)))
	}
}

// revivedCAs words each retirement that a restore undid. It revoked no certificate, so no loss tells of it.
func (r *Replica) revivedCAs(chain *ca.Chain) (problems []*pb.Problem) {
	retired, err := keyfile.ReadCertificates(datadir.Dir(r.opts.Dir).Retired())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return []*pb.Problem{retiredUnreadCheck.Problem(lostHistory, err)}
	}
	for _, cert := range chain.Certificates() {
		if slices.ContainsFunc(retired, func(old *x509.Certificate) bool { return ca.SameKey(old.PublicKey, cert.PublicKey) }) {
			problems = append(problems, revivedCheck.Problem(lostHistory,
				fmt.Errorf("the restore brought back the retired CA %q, so all that it certified works again", cert.Subject.CommonName)))
		}
	}
	return problems
}
