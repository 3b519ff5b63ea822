package proxy_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/salt/saltkey"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestAWithdrawalReachesWhatARestoreLost(t *testing.T) {
	t.Parallel()
	for name, reportedFirst := range map[string]bool{"reported before": true, "reported after": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a := fleettest.StartAuthority(t)
			f := startFrontend(t, a, "fe1")
			for _, name := range []string{"revoked", "cleaned", "upper", "other-kind"} {
				a.Enrol(name)
			}
			f.enrolMinion("replaced", fleettest.SaltKey(t, 0))
			f.enrolMinion("ci1", fleettest.SaltKey(t, 1))
			path := takeBackup(t, a)
			clean(t, a, "replaced")
			f.awaitGone("minions/replaced")
			for n, id := range []string{"revoked", "cleaned", "UPPER", "other-kind", "replaced", "salt-only", "ci2"} {
				f.enrolMinion(id, fleettest.SaltKey(t, 2+n))
			}
			lost, spared := a.Enrol("replaced"), a.Enrol("ci2")
			f.awaitReplica()
			f.awaitSameCRLs()
			f.stop()
			restore(t, a, path)
			if reportedFirst {
				f.start()
				awaitLosses(t, a, 10)
			}

			selection := fleettest.Names("revoked", "upper", "replaced", "salt-only")
			selection.WholeMachine = true
			reply, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: selection})
			require.NoError(t, err)
			if reportedFirst {
				require.Len(t, reply.GetDecision().GetOutcomes(), 7)
				for _, outcome := range reply.GetDecision().GetOutcomes() {
					require.Equal(t, pb.Result_RESULT_CHANGED, outcome.GetResult(), outcome)
				}
			}
			clean(t, a, "cleaned")
			revoke(t, a, member(pb.Kind_KIND_PUPPET, "other-kind"))
			deletion, err := saltkey.Plan(t.Context(), saltkey.Remote(a.Admin), saltkey.Delete, saltkey.Match("ci*"), saltkey.Include{})
			require.NoError(t, err)
			_, err = deletion.Apply(t.Context())
			require.NoError(t, err)
			if !reportedFirst {
				f.start()
			}

			settle(t, a, false, awaitLosses(t, a, 2)...)
			f.awaitKey("minions/other-kind", fleettest.SaltKey(t, 5))
			for _, id := range []string{"revoked", "UPPER", "replaced", "salt-only"} {
				require.Contains(t, states(t, a, id), pb.State_STATE_REJECTED, id)
				require.NotContains(t, states(t, a, id), pb.State_STATE_ACCEPTED, id)
			}
			require.Empty(t, states(t, a, "cleaned"))
			require.Equal(t, []pb.State{pb.State_STATE_SIGNED}, states(t, a, "ci2"))
			require.True(t, a.Puppet().Lists(lost.Leaf))
			require.False(t, a.Puppet().Lists(spared.Leaf))
			requireSoundStore(t, a)
		})
	}
}

func TestAFrontendThatCannotWriteHandsOverItsCRL(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	stolen := a.Enrol("stolen")
	path := takeBackup(t, a)
	f.enrolMinion("m1", fleettest.SaltKey(t, 1))
	revoke(t, a, fleettest.Names("stolen"))
	f.awaitSameCRLs()
	// No file can take the place of a directory, and no CA of the authority has signed the other file.
	require.NoError(t, os.Mkdir(f.holdoverPath(), 0o700))
	writeFile(t, filepath.Join(f.config.Dir, "retired-other.crl"), string(fleettest.StartAuthority(t).Puppet().CRLs()[0].Raw))

	restore(t, a, path)
	eventually(t, "the revocation is reapplied", func() bool { return a.Puppet().Lists(stolen.Leaf) })
	eventually(t, "a finding tells of the rest", func() bool {
		status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
		require.NoError(t, err)
		return slices.ContainsFunc(status.GetFindings(), func(found *pb.HealthFinding) bool {
			return found.GetCode() == "restore-handover" && strings.Contains(found.GetFix(), "make room")
		})
	})

	// Only a first hand-over may tell of an acceptance, so the CRLs must not have counted as one.
	require.NoError(t, os.Remove(f.holdoverPath()))
	settle(t, a, false, awaitLosses(t, a, 1)...)
	f.awaitKey("minions/m1", fleettest.SaltKey(t, 1))
}
