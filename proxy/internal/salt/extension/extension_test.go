package extension

import (
	"log/slog"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/integrations/salt"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/internal/salt/saltsetup"
	"github.com/fleetpki/fleetpki/internal/salt/saltwire"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/salt/bus"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

func newExtension(t *testing.T) *Extension {
	t.Helper()
	dir := t.TempDir()
	return New(Options{
		Env:      worker.Env{Dir: dir, Logger: slog.New(slog.DiscardHandler), OnChange: func() {}},
		Settings: &saltconfig.Master{File: filepath.Join(dir, "master"), LoopInterval: time.Minute},
		Master:   func() bus.State { return bus.State{Alive: true} },
	})
}

func (e *Extension) decided(revision uint64, role pb.Role, actions ...pb.Action) {
	change := &pb.Change{Time: timestamppb.Now(), Actor: &pb.Actor{Role: role}}
	for _, action := range actions {
		change.Events = append(change.Events, &pb.Event{Action: action, Kind: pb.Kind_KIND_SALT, Name: "web1"})
	}
	e.Observe(replica.Update{Revision: revision, Changes: []*pb.Change{change}})
}

func TestAutomationGetsOneRotationInEachLoopInterval(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		e := newExtension(t)
		e.status.engines = []*engine{{}}
		hurried := func(revision uint64, role pb.Role) bool {
			e.decided(revision, role, pb.Action_ACTION_CLEANED)
			e.Hurry(revision-1, false)
			select {
			case <-e.hurry:
				return true
			default:
				return false
			}
		}
		assert.True(t, hurried(1, pb.Role_ROLE_FRONTEND))
		assert.False(t, hurried(2, pb.Role_ROLE_FRONTEND))
		assert.True(t, hurried(3, pb.Role_ROLE_ADMIN))
		assert.True(t, hurried(4, pb.Role_ROLE_USER))
		assert.False(t, hurried(5, pb.Role_ROLE_AUTHORITY))
		time.Sleep(time.Minute + time.Second)
		assert.True(t, hurried(6, pb.Role_ROLE_FRONTEND))
	})
}

func TestWhichDecisionsAreFired(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		e := newExtension(t)
		e.inUse.Store(true)
		fired := func(filed uint64) (acts []string) {
			for _, d := range e.backlog.next(filed, e.echoes.fired) {
				acts = append(acts, d.Act)
				e.Hear(saltwire.Event{Removed: d.ID, Act: d.Act})
			}
			e.backlog.done()
			return acts
		}
		e.decided(1, pb.Role_ROLE_ADMIN, pb.Action_ACTION_IMPORTED, pb.Action_ACTION_OFFERED)
		e.decided(2, pb.Role_ROLE_ADMIN, pb.Action_ACTION_CLEANED, pb.Action_ACTION_ACCEPTED, pb.Action_ACTION_REJECTED)
		assert.Empty(t, fired(1))
		assert.Equal(t, []string{"accept"}, fired(2))

		e.Hear(saltwire.Event{Removed: "web1", Act: "delete"})
		e.decided(3, pb.Role_ROLE_FRONTEND, pb.Action_ACTION_CLEANED)
		assert.Empty(t, fired(3), "salt-key has fired it")
		for revision := uint64(4); revision < 6; revision++ {
			e.decided(revision, pb.Role_ROLE_FRONTEND, pb.Action_ACTION_CLEANED)
			assert.Equal(t, []string{"delete"}, fired(revision), "the engine's own event stands for no later decision")
		}

		e.decided(6, pb.Role_ROLE_ADMIN, pb.Action_ACTION_REVOKED)
		time.Sleep(maxAge)
		assert.Empty(t, fired(6))
	})
}

func TestFindingsOfAnInstalledExtension(t *testing.T) {
	t.Parallel()
	e := newExtension(t)
	found := func(missing time.Duration) (codes []string) {
		e.check(missing)
		for _, problem := range e.problems.List() {
			codes = append(codes, problem.GetFinding().GetCode())
		}
		return codes
	}
	install := func() {
		files, err := saltsetup.Files(e.opts.Settings.File)
		require.NoError(t, err)
		for _, file := range files {
			require.NoError(t, file.Install())
		}
	}
	e.status.socket = os.ErrPermission
	assert.Empty(t, found(time.Hour), "it is optional")
	_, err := e.Ping(t.Context(), []string{"web1"})
	require.ErrorContains(t, err, "fleetpki setup salt --salt-config")

	install()
	assert.Equal(t, []string{"salt-extension-socket"}, found(time.Hour))
	e.status.socket = nil
	assert.Empty(t, found(time.Second))
	assert.Equal(t, []string{"salt-extension-down"}, found(time.Hour))
	e.status.engines = []*engine{{greeting: call{Digest: salt.Digest()}}}
	assert.Empty(t, found(0))

	require.NoError(t, os.WriteFile(e.opts.Settings.File, []byte("engines: [slack]"), 0o600))
	assert.Equal(t, []string{"salt-extension-stale"}, found(0), "it hides the new engine")
	install()
	assert.Empty(t, found(0))
	e.status.engines[0].greeting.Error = "Salt cannot load key.accept"
	assert.Equal(t, []string{"salt-extension-broken"}, found(0))
}
