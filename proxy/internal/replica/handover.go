package replica

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

// partSize keeps a message well under what the authority takes.
const partSize = 1 << 20

// handedOver is how the latest attempt ended, and at which count of triggers it began.
type handedOver struct {
	trigger uint64
	err     error
}

// handOverPending reports whether the authority has yet to hear the holdover, and why if an attempt failed.
func (r *Replica) handOverPending() (bool, error) {
	last := r.handedOver.Load()
	if last == nil || last.trigger != r.triggers.Load() {
		return true, nil
	}
	return last.err != nil, last.err
}

// keepHandingOver runs beside a stream, so that an authority which cannot take the holdover is still followed.
func (r *Replica) keepHandingOver(ctx context.Context, db *state.DB) {
	backoff := worker.Backoff{Max: refusedDelay}
	for {
		changed := r.published.Next()
		var again <-chan time.Time
		if pending, before := r.handOverPending(); pending {
			trigger := r.triggers.Load()
			err := r.handOver(ctx, db)
			if ctx.Err() != nil {
				return
			}
			if err != nil {
				changed, again = nil, time.After(backoff.Next())
			}
			if err != nil && before == nil {
				r.opts.Logger.Error("cannot hand over what the restore lost; trying again", "cause", err)
			}
			r.handedOver.Store(&handedOver{trigger, err})
			r.opts.OnChange()
		}
		select {
		case <-changed:
		case <-again:
		case <-ctx.Done():
			return
		}
	}
}

// handOver calls even with nothing to say, which a restored authority waits to hear.
func (r *Replica) handOver(ctx context.Context, db *state.DB) error {
	h := r.holdover.Load()
	epoch, err := state.Read(ctx, db, (*state.View).Epoch)
	if err != nil || epoch == nil {
		return err
	}
	crls := slices.DeleteFunc(slices.Clone(h.GetCrls()), func(crl *pb.CRL) bool { return db.Trust().Chain.Find(crl.GetIssuerId()) == nil })
	if err = r.send(ctx, split(&pb.HandOverRequest{EpochId: epoch.GetId()}, crls, h.GetLosses())); err == nil {
		r.opts.Logger.Info("handed over what it remembers from before the restore", "losses", len(h.GetLosses()))
	}
	return err
}

// keepHandingOverCRLs stands in while nothing can be written, until it has succeeded once.
// The other losses can only be found by comparing the replica with a stored copy of the new epoch.
func (r *Replica) keepHandingOverCRLs(ctx context.Context) {
	if pending, _ := r.handOverPending(); !r.changing.Load() && (!pending || len(r.holdover.Load().GetCrls()) == 0) {
		return
	}
	for backoff := (worker.Backoff{Max: refusedDelay}); ; {
		err := r.handOverCRLs(ctx)
		if err == nil || ctx.Err() != nil {
			return
		}
		r.opts.Logger.Error("cannot hand over its CRLs from before the restore; trying again", "cause", err)
		flow.Sleep(ctx, backoff.Next())
	}
}

func (r *Replica) handOverCRLs(ctx context.Context) error {
	epochID, err := r.upstreamEpoch(ctx)
	if err != nil || epochID == "" {
		return err
	}
	crls := slices.Clone(r.holdover.Load().GetCrls())
	if r.Present() {
		for _, list := range r.db.Trust().Lists {
			crls = append(crls, &pb.CRL{Der: list.Raw()})
		}
	}
	// The authority passes over what its own CAs have not signed.
	retired, _ := fs.Glob(os.DirFS(r.opts.Dir), filepath.Base(r.retiredCRLPath("*")))
	for _, name := range retired {
		if der, _ := os.ReadFile(filepath.Join(r.opts.Dir, name)); len(der) > 0 {
			crls = append(crls, &pb.CRL{Der: der})
		}
	}
	return r.send(ctx, split(&pb.HandOverRequest{EpochId: epochID, CrlsOnly: true}, crls, nil))
}

// upstreamEpoch returns the id of the authority's latest restore, which each page of a snapshot has.
func (r *Replica) upstreamEpoch(ctx context.Context) (string, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	snapshot, err := r.opts.Authority.Snapshot(ctx, &pb.SnapshotRequest{})
	if err != nil {
		return "", err
	}
	page, err := snapshot.Recv()
	return page.GetEpochId(), err
}

func (r *Replica) send(ctx context.Context, parts []*pb.HandOverRequest) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	call, err := r.opts.Authority.HandOver(ctx)
	if err != nil {
		return err
	}
	for _, part := range parts {
		// EOF means that the authority has ended the call, and its answer says why.
		if err := call.Send(part); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
	}
	_, err = call.CloseAndRecv()
	return err
}

func split(first *pb.HandOverRequest, crls []*pb.CRL, losses []*pb.Loss) []*pb.HandOverRequest {
	parts := []*pb.HandOverRequest{first}
	for _, crl := range crls {
		for part := range slices.Chunk(crl.GetDer(), partSize) {
			parts = append(parts, &pb.HandOverRequest{CrlPart: part})
		}
		parts[len(parts)-1].CrlComplete = true
	}
	size := partSize
	for _, loss := range losses {
		if size += proto.Size(loss); size > partSize || len(parts[len(parts)-1].GetLosses()) == rpc.MaxTargets {
			parts, size = append(parts, &pb.HandOverRequest{}), proto.Size(loss)
		}
		last := parts[len(parts)-1]
		last.Losses = append(last.Losses, loss)
	}
	return parts
}

const lostHistory = pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY

// What a restore can leave behind.
var (
	heldCRLCheck       = finding.Check{Code: "restore-crl", Level: finding.Fault, Hold: finding.Blocks}
	handOverCheck      = finding.Check{Code: finding.HandOver, Level: finding.Unknown, Hold: finding.Delays, Fix: "wait; if it stays so, read the logs of this frontend and of the authority"}
	undoneCheck        = finding.Check{Code: "restore-rotation", Level: finding.Fault}
	revivedCheck       = finding.Check{Code: "restore-retired-ca", Level: finding.Fault, Fix: "finish the rotation again, up to `fleetpki ca rotate retire`"}
	retiredUnreadCheck = finding.Check{Code: "restore-retired-ca", Level: finding.Unknown, Fix: "put that file back from a backup, or remove it if no rotation was undone"}
)

// Amend adds to a report what a restored authority has to know. It comes after the components', since it may void their progress.
func (r *Replica) Amend(report *pb.Report) {
	if problem := r.writeFailure.Load(); problem != nil {
		report.Problems = slices.Insert(report.Problems, 0, proto.CloneOf(problem))
	}
	h, trust := r.holdover.Load(), r.Trust()
	if pending, err := r.handOverPending(); pending && len(h.GetLosses())+len(h.GetCrls()) > 0 {
		report.MoreLosses = uint64(len(h.GetLosses()) + len(h.GetCrls()))
		report.Problems = append(report.Problems, handOverCheck.Problem(lostHistory,
			fmt.Errorf("it has yet to hand over what the restore lost: %w", cmp.Or(err, errors.New("that is under way")))))
	}
	if r.changing.Load() && r.Unwritable() {
		report.Problems = append(report.Problems, handOverCheck.Problem(lostHistory, errkind.WithFix("make room on the disk of its --dir, or mend that disk",
			"it can send only its CRLs until it can write again, so the Salt keys and certificates that only it remembers from before the restore are missing")))
	}
	if r.changing.Load() {
		// The restored authority numbers its log anew, and would take the old log's revisions for its own.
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
