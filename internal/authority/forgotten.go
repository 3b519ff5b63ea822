package authority

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/state"
)

// A frontend that joined or renewed after the backup has no role, but goes on serving what it
// last heard. The authority learns of it when it calls, or from another frontend's hand-over,
// and counts it as a place that lacks revocations until it joins again or is revoked.

var (
	forgottenCheck = finding.Check{Code: "restore-frontend", Level: finding.Fault, Hold: finding.Blocks}
	unheardCheck   = finding.Check{
		Code: finding.HandOver, Level: finding.Unknown,
		Fix: "see that it runs and read its log, which says so if the restore undid its certificate or a rotation",
	}
)

// sinceRestore is what a process keeps about the latest restore, which never happens while it runs.
type sinceRestore struct {
	// epoch is nil if there was none.
	epoch *pb.Epoch
	// redialed is when every frontend that runs has had time to call.
	redialed time.Time
	// handingOver holds the names of the frontends that are doing so.
	handingOver sync.Map
}

func (a *Authority) readEpoch(ctx context.Context, redialTime time.Duration) error {
	return a.db.View(ctx, func(v *state.View) error {
		if a.restored.epoch = v.Epoch(); a.restored.epoch != nil && v.HeadTime().Equal(a.restored.epoch.GetBegan().AsTime()) {
			a.restored.redialed = time.Now().Add(redialTime)
		}
		return nil
	})
}

func (a *Authority) awaitRedials(ctx context.Context) {
	select {
	case <-time.After(time.Until(a.restored.redialed)):
	case <-ctx.Done():
	}
}

// hearingUndone lets a client finish its handshake if the restore undid the rotation to its CA.
// Identify refuses it all the same, but so both sides learn why.
func (a *Authority) hearingUndone(base *tls.Config) *tls.Config {
	if a.restored.epoch == nil {
		return base
	}
	outer := base.Clone()
	outer.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		config, err := base.GetConfigForClient(hello)
		if err != nil {
			return nil, err
		}
		trust, config := a.Trust(), config.Clone()
		config.ClientCAs = x509.NewCertPool()
		for _, cert := range trust.Chain.Certificates() {
			config.ClientCAs.AddCert(state.Anchor(cert))
		}
		config.VerifyConnection = func(conn tls.ConnectionState) error {
			if len(conn.VerifiedChains) == 0 {
				return nil
			}
			// Only a CA of the chain may vouch for the date of an undone one. Others under a shared root could give any.
			path := conn.VerifiedChains[0]
			if len(path) > 1 && signer.IssuesLeaves(trust, ca.IssuerID(path[1])) || len(path) == 3 && state.IsUndone(path[1], a.restored.epoch) {
				return nil
			}
			return errors.New("the client's certificate is not from a CA of this authority")
		}
		return config, nil
	}
	return outer
}

// noteForgotten stores a frontend that has shown a certificate which the restore lost.
func (a *Authority) noteForgotten(ctx context.Context, forgotten *state.ForgottenError) error {
	cert := forgotten.Certificate
	name := strings.TrimPrefix(peerid.Plain(cert.URIs[0]).Path, "/")
	if !peerid.Has(cert, peerid.Member(datadir.RoleName(pb.Role_ROLE_FRONTEND), name)) || name == "" {
		return nil
	}
	loss := &pb.Loss{Issuance: state.NewIssuance(cert, forgotten.Issuer, &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: name}), Certificate: cert.Raw}
	noted, err := state.Read(ctx, a.db, func(v *state.View) bool {
		return v.OpenLoss(loss).GetLoss().GetCertificate() != nil || forgotten.Undone && v.Waived(loss)
	})
	if err != nil || noted {
		return err
	}
	if _, err = a.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
		tx.PutOpenLoss(&pb.OpenLoss{Loss: loss, Frontends: []string{name}})
		tx.Log(&pb.Event{Action: pb.Action_ACTION_REFUSED, Kind: pb.Kind_KIND_FRONTEND, Name: name, Serial: state.FormatSerial(cert.SerialNumber.Bytes()), Detail: "a restore lost its certificate"})
		return nil
	}); err == nil {
		a.frontends.changed.Broadcast()
	}
	return err
}

// rejoined reports whether a frontend has joined since the restore.
func rejoined(v *state.View, frontend string) bool {
	return slices.ContainsFunc(historySinceRestore(v, frontend, pb.Action_ACTION_JOINED), func(item *pb.HistoryItem) bool {
		return item.GetEvent().GetKind() == pb.Kind_KIND_FRONTEND
	})
}

// explainRestore adds to a frontend's report what the restore has to do with its absence.
func explainRestore(v *state.View, status *pb.FrontendStatus, forgotten []*pb.Loss) {
	var problem *pb.Problem
	name := status.GetName()
	switch {
	case status.GetConnected() && !slices.ContainsFunc(forgotten, func(loss *pb.Loss) bool { return loss.GetCertificate() != nil }):
		return
	case len(forgotten) > 0:
		cause := "its certificate is newer than the backup that the authority was restored from"
		if issuer := forgotten[0].GetIssuance().GetIssuerId(); !slices.Contains(v.Chain().GetIssuerIds(), issuer) {
			cause = "its certificate comes from a CA whose rotation the restore undid"
		}
		problem = forgottenCheck.Problem(pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY, errkind.WithFix(fixRejoin(name),
			"%s, so it learns of no revocation, and those that only it remembers are missing", cause))
		// A report with another certificate is an old one, or that of the machine which it replaced.
		status.Connected, status.Report = false, nil
	case !v.HandedOver(name):
		problem = unheardCheck.Problem(pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY, errors.New("it has not been heard since the restore, so revocations that only it remembers are missing"))
	default:
		return
	}
	explainAbsence(status, problem)
}

// explainAbsence adds a problem that a frontend cannot report by itself.
func explainAbsence(status *pb.FrontendStatus, problem *pb.Problem) {
	if status.GetReport() == nil {
		status.Report = &pb.Report{}
	}
	problem.Finding.Subject = status.GetName()
	status.Report.Problems = append(status.Report.Problems, problem)
}

func fixRejoin(name string) string {
	return fmt.Sprintf(
		"make it a token with `%s`, remove only frontend/ from its --dir, and start it with that token; or if it is gone for good run `%s`",
		display.Shell("fleetpki", "token", "create", "--role", "frontend", "--replace", "--name", name), display.Shell("fleetpki", "revoke", "--kind", "frontend", name))
}
