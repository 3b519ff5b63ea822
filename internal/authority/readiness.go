package authority

import (
	"context"
	"crypto"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
)

var (
	keyCheck   = finding.Check{Code: "authority-key", Level: finding.Fault, Fix: signer.FixLostKey}
	tokenCheck = finding.Check{
		Code: "authority-token", Level: finding.Fault,
		Fix: "see that the token runs, and that this machine reaches it; the authority then logs in again by itself",
	}
)

// keyHealth is what is known of the signing keys. They are checked in the
// background, so that no health check waits for a token or can keep one busy.
type keyHealth struct {
	latest   atomic.Pointer[keyReport]
	checking singleflight.Group
	lines    flow.LogQuota
	// failed is for a signature that failed, and mended for a key that works again.
	failed, mended flow.Signal
}

type keyReport struct {
	// signsFor holds the ids of the CAs whose keys work.
	signsFor []string
	findings []*pb.HealthFinding
}

func (h *keyHealth) report() keyReport {
	if latest := h.latest.Load(); latest != nil {
		return *latest
	}
	return keyReport{}
}

// Ready reports whether this authority reaches its store, believes its clock, can be verified, and can
// sign for each CA that has hosts. A CA that is only published has none, so its key may still be on its way.
func (a *Authority) Ready(ctx context.Context) bool {
	trust, err := a.CurrentTrust(ctx)
	if err != nil || trust == nil || a.clock.Failure() != nil {
		return false
	}
	r, signsFor := rotationOf(trust), a.keyHealth.report().signsFor
	for _, issuer := range trust.Issuers {
		if unused := r.stage == pb.Stage_STAGE_PUBLISHED && issuer == r.new; !unused && !slices.Contains(signsFor, ca.IssuerID(issuer)) {
			return false
		}
	}
	return !slices.Contains(a.servesUnder(), "")
}

func (a *Authority) keyFindings() []*pb.HealthFinding { return a.keyHealth.report().findings }

func (a *Authority) keyFailed(cause error) {
	a.keyHealth.lines.Spend(a.log).Error("a signature failed", "error", cause)
	a.keyHealth.failed.Broadcast()
}

func (a *Authority) watchKeys(ctx context.Context) {
	for ctx.Err() == nil {
		select {
		case <-a.keyHealth.failed.Next():
		case <-time.After(heartbeat):
		case <-ctx.Done():
			return
		}
		a.checkKeys(ctx)
	}
}

// checkKeys brings keyHealth up to date. A call into a token cannot be
// cancelled, so one that hangs is left to run, and no second is begun.
func (a *Authority) checkKeys(ctx context.Context) {
	// If the store cannot be read, the authority is not ready anyway.
	signing, _ := state.Read(ctx, a.db, (*state.View).MasterSigning)
	select {
	case <-a.keyHealth.checking.DoChan("", func() (any, error) {
		report := a.tryKeys(signing)
		a.keys.Hung.Store(false)
		a.takeKeyReport(report)
		return struct{}{}, nil
	}):
	case <-time.After(signer.TokenPatience):
		a.keys.Hung.Store(true)
		a.takeKeyReport(keyReport{findings: []*pb.HealthFinding{tokenCheck.Found(commit.OwnSubject, signer.ErrHung)}})
	case <-ctx.Done():
	}
}

func (a *Authority) tryKeys(signing *pb.MasterSigning) (report keyReport) {
	works := func(key crypto.Signer, err error) bool {
		check := keyCheck
		if err == nil {
			check, err = tokenCheck, custody.Check(key)
		}
		if err != nil {
			report.findings = append(report.findings, check.Found(commit.OwnSubject, err))
		}
		return err == nil
	}
	for _, issuer := range a.Trust().Issuers {
		if works(a.keys.KeyOf(issuer)) {
			report.signsFor = append(report.signsFor, ca.IssuerID(issuer))
		}
	}
	if signing != nil {
		works(a.readMasterSigningKey(signing))
	}
	return report
}

func (a *Authority) takeKeyReport(report keyReport) {
	before := a.keyHealth.report()
	a.keyHealth.latest.Store(&report)
	switch faults := len(report.findings); {
	case faults > len(before.findings):
		for _, found := range report.findings {
			a.log.Error("a signing key cannot be used", "cause", found.GetCause(), "fix", found.GetFix())
		}
	case faults < len(before.findings):
		a.log.Info("a signing key that could not be used works now")
		a.keyHealth.mended.Broadcast()
	default:
		return
	}
	a.frontends.reported.Broadcast()
}
