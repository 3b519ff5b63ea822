package replica

import (
	"cmp"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/state"
)

const lostHistory = pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY

// What a restore can leave behind.
var (
	heldCRLCheck       = finding.Check{Code: "restore-crl", Level: finding.Fault, Hold: finding.Blocks}
	handOverCheck      = finding.Check{Code: finding.HandOver, Level: finding.Unknown, Hold: finding.Delays, Fix: "wait; if it stays so, read the logs of this frontend and of the authority"}
	undoneCheck        = finding.Check{Code: "restore-rotation", Level: finding.Fault}
	revivedCheck       = finding.Check{Code: "restore-retired-ca", Level: finding.Fault, Fix: "finish the rotation again, up to `fleetpki ca rotate retire`"}
	retiredUnreadCheck = finding.Check{Code: "restore-retired-ca", Level: finding.Unknown, Fix: "put that file back from a backup, or remove it if no rotation was undone"}
)

// Amend adds to a report what a restored authority has to know. It comes last.
func (r *Replica) Amend(report *pb.Report) {
	if problem := r.writeFailure.Load(); problem != nil {
		report.Problems = slices.Insert(report.Problems, 0, proto.CloneOf(problem))
	}
	h, trust := r.holdover.Load(), r.Trust()
	if owes, err := r.owesHandOver(); owes && len(h.GetLosses())+len(h.GetCrls()) > 0 {
		report.MoreLosses = uint64(len(h.GetLosses()) + len(h.GetCrls()))
		report.Problems = append(report.Problems, handOverCheck.Problem(lostHistory,
			fmt.Errorf("it has yet to hand over what the restore lost: %w", cmp.Or(err, errors.New("that is under way")))))
	}
	if r.changing.Load() && r.Unwritable() {
		report.Problems = append(report.Problems, handOverCheck.Problem(lostHistory, errkind.WithFix("make room on the disk of its --dir, or mend that disk",
			"it can send only its CRLs until it can write again, so the Salt keys and certificates that only it remembers from before the restore are missing")))
	}
	if r.changing.Load() {
		// The revisions of the history that it is leaving would pass for progress in the new one.
		report.Revision, report.CrlGeneration, report.MoreLosses = 0, 0, 1
	}
	if trust == nil {
		return
	}
	if len(h.GetLeftEpochIds()) > 0 {
		report.Problems = append(report.Problems, r.revivedCAs(trust.Chain)...)
	}
	if undone := h.GetUndone(); undone != nil {
		report.Problems = append(report.Problems, undoneProblem(undone, trust))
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
		check := heldCRLCheck
		fix := "give the authority the newer one with `fleetpki ca crl FILE`, or if the restore brought back a retired CA, repeat the rotation with --force up to `fleetpki ca rotate retire`"
		if slices.ContainsFunc(trust.Issuers, cert.Equal) {
			check.Hold = finding.Delays
			report.CrlGeneration, fix = 0, "wait until the authority has signed one with the revocations that it lost; if this stays so, read the authority's log"
		}
		report.Problems = append(report.Problems, check.Problem(lostHistory, errkind.WithFix(fix, "it serves the CRL of %q from before the restore", cert.Subject.CommonName)))
	}
}

func undoneProblem(undone *pb.UndoneRotation, trust *state.Trust) *pb.Problem {
	var effects, steps []string
	switch {
	case ca.IssuerID(trust.Issuers[0]) != undone.GetSignerId():
	case trust.Chain.Find(undone.GetIssuerId()) != nil:
		effects, steps = []string{"the CA before it signs again"}, []string{"run `fleetpki ca rotate activate`"}
	default:
		effects, steps = []string{"any hosts that it certified are refused"}, []string{"repeat the rotation from `fleetpki ca rotate publish`, and enrol those hosts again"}
	}
	if undone.GetRetired() {
		effects, steps = append(effects, "all that the retired CA certified works again"), append(steps, "go on up to `fleetpki ca rotate retire`")
	}
	return undoneCheck.Problem(lostHistory, errkind.WithFix(strings.Join(steps, "; "),
		"the restore undid the rotation to the CA %q, so %s", undone.GetIssuerName(), strings.Join(effects, ", and ")))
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
