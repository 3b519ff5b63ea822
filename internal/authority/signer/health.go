package signer

import (
	"context"
	"crypto"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
)

// checkInterval is the longest time between two checks of the keys.
const checkInterval = 2 * time.Second

// tokenPatience is how long a PKCS#11 token may take over a check before it counts as hung.
const tokenPatience = 10 * time.Second

// errHung is why nothing is signed meanwhile.
var errHung = fmt.Errorf("the token has not answered for %s", tokenPatience)

var (
	keyCheck   = finding.Check{Code: "authority-key", Level: finding.Fault, Fix: fixLostKey}
	tokenCheck = finding.Check{
		Code: "authority-token", Level: finding.Fault,
		Fix: "see that the token runs, and that this machine reaches it; the authority then logs in again by itself",
	}
)

// keyHealth is what is known of the signing keys. They are checked in the
// background, so that no health check waits for a PKCS#11 token or can keep one busy.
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

func (s *Signer) keyFailed(cause error) {
	s.health.lines.Spend(s.commit.Log).Error("a signature failed", "error", cause)
	s.health.failed.Broadcast()
}

// WatchKeys checks the keys until ctx ends, and at once after a signature has failed.
func (s *Signer) WatchKeys(ctx context.Context) {
	for ctx.Err() == nil {
		select {
		case <-s.health.failed.Next():
		case <-time.After(checkInterval):
		case <-ctx.Done():
			return
		}
		s.CheckKeys(ctx)
	}
}

// CheckKeys brings keyHealth up to date. A call into a PKCS#11 token cannot be
// cancelled, so one that hangs is left to run, and no second is begun.
func (s *Signer) CheckKeys(ctx context.Context) {
	// If the store cannot be read, the authority is not ready anyway.
	signing, _ := state.Read(ctx, s.db, (*state.View).MasterSigning)
	select {
	case <-s.health.checking.DoChan("", func() (any, error) {
		report := s.tryKeys(signing)
		s.keys.hung.Store(false)
		s.takeKeyReport(report)
		return struct{}{}, nil
	}):
	case <-time.After(tokenPatience):
		s.keys.hung.Store(true)
		s.takeKeyReport(keyReport{findings: []*pb.HealthFinding{tokenCheck.Found(commit.OwnSubject, errHung)}})
	case <-ctx.Done():
	}
}

func (s *Signer) tryKeys(signing *pb.MasterSigning) (report keyReport) {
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
	for _, issuer := range s.db.Trust().Issuers {
		if works(s.keys.KeyOf(issuer)) {
			report.signsFor = append(report.signsFor, ca.IssuerID(issuer))
		}
	}
	if signing != nil {
		works(s.keys.MasterSigningKey(signing))
	}
	return report
}

func (s *Signer) takeKeyReport(report keyReport) {
	before := s.health.report()
	s.health.latest.Store(&report)
	switch faults := len(report.findings); {
	case faults > len(before.findings):
		for _, found := range report.findings {
			s.commit.Log.Error("a signing key cannot be used", "cause", found.GetCause(), "fix", found.GetFix())
		}
	case faults < len(before.findings):
		s.commit.Log.Info("a signing key that could not be used works now")
		s.health.mended.Broadcast()
	default:
		return
	}
	s.news.Broadcast()
}

// SignsFor returns the ids of the CAs whose keys worked at the last check.
func (s *Signer) SignsFor() []string { return s.health.report().signsFor }

// Findings names the keys that failed the last check.
func (s *Signer) Findings() []*pb.HealthFinding { return s.health.report().findings }

// Mended is closed when a key that failed next works again.
func (s *Signer) Mended() <-chan struct{} { return s.health.mended.Next() }
