//go:build interop && linux

package interop

import (
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These masters look for a dropfile once a minute, and have Salt's own directories under their root_dir.
func TestARevokedMinionRunsNoFurtherJobAtSaltsDefaults(t *testing.T) {
	need(t, "salt")
	t.Parallel()
	for name, id := range map[string]any{"with an id": "salt1", "with only a minion_id": nil} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := startFleet(t)
			m := configureMaster(t, "salt1", "127.0.0.1", freePort(t), settings{
				"publish_port": freePort(t), "id": id, "loop_interval": nil, "pki_dir": nil, "cachedir": nil, "sock_dir": nil,
			})
			writeFile(t, m.dir, "etc/salt/minion_id", "salt2.example.test\n")
			m.start(t)
			s := site{m, f.addFrontend(t, "salt.example.test", "--salt-config", filepath.Join(m.dir, "master"))}
			outlivesRefusal := settings{"rejected_retry": true}
			doomed, bystander := startMinion(t, "web1", m, outlivesRefusal), startMinion(t, "db1", m, nil)
			f.awaitPending(t, 2, doomed.daemon, bystander.daemon)
			f.cli(t, "accept", "--all", "--wait").ok(t)
			s.awaitAnswer(t, doomed)
			s.awaitAnswer(t, bystander)
			control := s.broadcast(t)
			waitFor(t, "both to run a job", func() bool {
				return exists(filepath.Join(control, doomed.id)) && exists(filepath.Join(control, bystander.id))
			})
			assert.NotRegexp(t, `(?m)^[^o]`, f.cli(t, "doctor").ok(t))
			assert.Regexp(t, `salt.example.test +(salt1|salt2.example.test_master) +yes +300\d`, f.cli(t, "status").ok(t))

			began := time.Now()
			f.cli(t, "revoke", doomed.id).ok(t)
			t.Logf("revoke took %v", time.Since(began).Round(time.Second))
			traces := s.broadcast(t)
			// A job that it cannot read makes a minion sign in again.
			waitFor(t, "the job to reach both", func() bool {
				return exists(filepath.Join(traces, bystander.id)) &&
					(exists(filepath.Join(traces, doomed.id)) || doomed.logged(t, "has rejected this minion's public key") > 0)
			}, doomed.daemon, bystander.daemon)
			assert.NoFileExists(t, filepath.Join(traces, doomed.id))
			for _, kept := range []string{"*/web1", "*/web1.p"} {
				left, err := filepath.Glob(filepath.Join(m.dir, "var/cache/salt/master", kept))
				require.NoError(t, err)
				assert.Empty(t, left)
			}
			f.cli(t, "doctor").ok(t)
		})
	}
}
