package authority_test

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

var errCommit = errors.New("the commit failed")

// commitFault fails one commit, counted from 1. The zero value fails none.
type commitFault struct {
	commit int
	stored bool
}

// faultyBackend is for one caller at a time.
type faultyBackend struct {
	store.Backend
	fault   commitFault
	commits int
}

func (b *faultyBackend) Update(ctx context.Context, fn func(store.Writer) error) error {
	switch b.commits++; {
	case b.commits != b.fault.commit:
		return b.Backend.Update(ctx, fn)
	case b.fault.stored:
		return errors.Join(b.Backend.Update(ctx, fn), errCommit)
	default:
		return b.Backend.Update(ctx, func(w store.Writer) error { return errors.Join(fn(w), errCommit) })
	}
}

// attempt is a call as its client repeats it. It returns the certificate that the client got, if any.
type attempt func() (*x509.Certificate, error)

// writeCase is a use case that writes, and what it must come to however it is interrupted.
type writeCase struct {
	name       string
	singleRoot bool
	prepare    func(*rig) attempt
	// events are all that it logs, or nil if that depends on the fault, and live is how many more certificates hold afterwards.
	events []string
	live   int
	// startsOver marks a call whose retry is a new request, so that the event of
	// a stored commit comes twice. Each of its commits logs one.
	startsOver bool
	// listeners is how many of its first commits each record a server certificate. On a shared
	// store, that of a failed attempt cannot be told from another authority's, and is left to end.
	listeners int
}

func TestEachCommitFailsBothWays(t *testing.T) {
	failEachCommit(t, everyWrite(t), func(t *testing.T, pristine string) *rig { return newRig(t, pristine, nil) })
}

func everyWrite(t *testing.T) []writeCase {
	return slices.Concat(hostWrites(), saltWrites(), memberWrites(t), caWrites())
}

func failEachCommit(t *testing.T, cases []writeCase, newRig func(t *testing.T, pristine string) *rig) {
	pristine := map[bool]string{false: pristineCA(t, false), true: pristineCA(t, true)}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			commits := c.run(newRig(t, pristine[c.singleRoot]), commitFault{})
			require.Positive(t, commits)
			for commit := 1; commit <= commits; commit++ {
				for _, way := range []string{"lost", "stored"} {
					t.Run(fmt.Sprintf("commit %d %s", commit, way), func(t *testing.T) {
						c.run(newRig(t, pristine[c.singleRoot]), commitFault{commit, way == "stored"})
					})
				}
			}
		})
	}
}

// run returns how many commits the call and its retry made.
func (c writeCase) run(r *rig, fault commitFault) int {
	call := c.prepare(r)
	before, err := r.Feed().Revision(r.ctx)
	require.NoError(r.t, err)
	events, live := c.events, r.countLive()+c.live
	if c.startsOver && fault.stored {
		events, live = append(slices.Clip(events), events[fault.commit-1]), live+min(c.live, 1)
	}
	if r.db.Shared() != nil && fault.stored && fault.commit <= c.listeners {
		live++
	}

	r.backend.fault, r.backend.commits = fault, 0
	if fault.commit > 0 {
		cert, err := call()
		require.ErrorIs(r.t, err, errCommit, "a failed commit is never acknowledged")
		assert.Nil(r.t, cert, "a failed call gives out no certificate")
		r.checkSound()
	}
	cert, err := call()
	require.NoError(r.t, err)

	if events != nil {
		assert.ElementsMatch(r.t, events, r.eventsAfter(before))
	}
	assert.Equal(r.t, live, r.countLive(), "live certificates")
	if cert != nil {
		peer, err := r.db.Recognize(r.ctx, cert)
		require.NoError(r.t, err)
		assert.NotNil(r.t, peer.Issuance, "the client's certificate is on record")
	}
	r.checkServedCRLs()
	r.checkSound()
	return r.backend.commits
}

func (r *rig) eventsAfter(revision uint64) (events []string) {
	require.NoError(r.t, r.Trail(r.ctx, r.admin, &pb.TrailRequest{AfterRevision: revision}, func(page []*pb.HistoryItem) error {
		for _, item := range page {
			event := item.GetEvent()
			events = append(events, strings.TrimSpace(strings.TrimPrefix(event.GetAction().String(), "ACTION_")+" "+event.GetName()))
		}
		return nil
	}))
	return events
}

func (r *rig) countLive() (live int) {
	require.NoError(r.t, r.db.View(r.ctx, func(v *state.View) error {
		for role := range pb.Role_name {
			for _, name := range v.Holders(pb.Role(role)) {
				live += len(slices.DeleteFunc(v.IssuedTo(pb.Role(role), name), func(i *pb.Issuance) bool { return !state.IsLive(i, time.Now()) }))
			}
		}
		return nil
	}))
	return live
}

// checkSound also sees that each host's certificate is on record.
func (r *rig) checkSound() {
	reply, err := r.Verify(r.ctx, r.admin, nil)
	require.NoError(r.t, err)
	assert.Empty(r.t, reply.GetFault())
}

func (r *rig) checkServedCRLs() {
	trust := r.Trust()
	crls, err := ca.ParseCRLs(trust.CRLs.PEM)
	require.NoError(r.t, err)
	require.NoError(r.t, r.db.View(r.ctx, func(v *state.View) error {
		assert.Equal(r.t, string(v.Chain().GetBundle()), string(trust.Bundle.PEM), "the served bundle is the stored one")
		for _, crl := range crls {
			if issuer := trust.Chain.IssuerOfCRL(crl); !slices.Contains(trust.Issuers, issuer) && durable.Exists(r.dir.RootKey()) {
				continue // An offline root signs its own list, which holds the retired CAs.
			}
			var stored, served [][]byte
			for revoked := range v.Revocations(ca.IssuerID(trust.Chain.IssuerOfCRL(crl))) {
				stored = append(stored, revoked.Serial.Bytes())
			}
			for _, entry := range crl.RevokedCertificateEntries {
				served = append(served, entry.SerialNumber.Bytes())
			}
			assert.ElementsMatch(r.t, stored, served, "the served CRL holds each stored revocation")
		}
		return nil
	}))
}
