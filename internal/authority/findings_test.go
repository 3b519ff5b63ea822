package authority

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/state"
)

func TestARevocationThatNoCRLHoldsIsAFault(t *testing.T) {
	dir, passed := t.TempDir(), time.Duration(0)
	err := InitDir(t.Context(), dir)
	require.NoError(t, err)
	opts := Options{Dir: dir, Now: func() time.Time { return time.Now().Add(passed) }}
	require.NoError(t, WhileStopped(t.Context(), opts, func(a *Authority, admin Caller) error {
		findings := func() []*pb.HealthFinding {
			status, err := a.Status(t.Context(), admin)
			require.NoError(t, err)
			return status.GetFindings()
		}
		// This is as far as a revocation gets while the key does not sign.
		_, err := a.commit.Change(t.Context(), commit.Itself, func(tx *state.Tx) error {
			require.Positive(t, tx.RevokeAll(pb.Role_ROLE_ADMIN, localAdmin, 0))
			return nil
		})
		require.NoError(t, err)
		passed = time.Minute
		require.Len(t, findings(), 1)
		assert.Equal(t, "crl-unsigned", findings()[0].GetCode())

		_, err = a.Revoke(t.Context(), Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "alice"}}, &pb.Selection{Targets: []*pb.Target{{Name: localAdmin, Kind: pb.Kind_KIND_ADMIN}}}, 0)
		assert.Empty(t, findings())
		return err
	}))
}

func TestLaterChangesDoNotExcuseACompilerThatLacksACRL(t *testing.T) {
	dir, passed := t.TempDir(), time.Duration(0)
	err := InitDir(t.Context(), dir)
	require.NoError(t, err)
	opts := Options{Dir: dir, Now: func() time.Time { return time.Now().Add(passed) }}
	require.NoError(t, WhileStopped(t.Context(), opts, func(a *Authority, _ Caller) error {
		_, err := a.Revoke(t.Context(), Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "alice"}}, &pb.Selection{Targets: []*pb.Target{{Name: localAdmin, Kind: pb.Kind_KIND_ADMIN}}}, 0)
		require.NoError(t, err)
		level := func() pb.Level {
			frontend := &pb.FrontendStatus{
				Name: "a", Connected: true, SameChain: true, SameCrls: true, SameKeys: true, NotAfter: timestamppb.New(time.Now().AddDate(1, 0, 0)),
				Report: &pb.Report{CrlGeneration: 2},
			}
			status := &pb.StatusResponse{Time: timestamppb.Now(), Frontends: []*pb.FrontendStatus{frontend}}
			status.Revision, err = a.commit.Change(t.Context(), commit.Itself, func(tx *state.Tx) error {
				tx.PutMaster(&pb.Master{Frontend: "another"})
				return nil
			})
			require.NoError(t, err)
			frontend.Report.Revision = status.GetRevision()
			found, err := state.Read(t.Context(), a.db, func(v *state.View) []*pb.HealthFinding { return a.feed.Findings(v, status) })
			require.NoError(t, err)
			require.Len(t, found, 1)
			return found[0].GetLevel()
		}
		assert.Equal(t, pb.Level_LEVEL_WARNING, level())
		passed = time.Minute
		assert.Equal(t, pb.Level_LEVEL_FAULT, level())
		return nil
	}))
}
