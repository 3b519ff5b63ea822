package pgtest

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

// StartPair starts a primary and its synchronous standby. Both keep that setting,
// so a standby that is promoted confirms no commit until another server follows it.
// primary.NewDatabase(standby) gives a URL that lists both.
func StartPair(t testing.TB) (primary, standby *Server) {
	t.Helper()
	primary, standby = Start(t), newServer(t)
	primary.Set("synchronous_standby_names", "*")
	primary.Set("wal_keep_size", "256MB")
	primary.Set("wal_retrieve_retry_interval", "100ms")
	standby.Follow(primary)
	return primary, standby
}

// Follow throws the server's data away, and returns once it is the synchronous standby of primary.
func (s *Server) Follow(primary *Server) {
	s.t.Helper()
	s.Stop()
	require.NoError(s.t, os.RemoveAll(s.path("data")))
	s.run("pg_basebackup", "--no-sync", "--no-manifest", "--checkpoint=fast", "--write-recovery-conf", "--host", primary.dir, "--port", "5432", "--username", User)
	s.Restart()
	primary.Await("EXISTS (SELECT FROM pg_stat_replication WHERE sync_state = 'sync' AND state = 'streaming')")
}

// Promote makes a standby a primary.
func (s *Server) Promote() {
	s.t.Helper()
	s.Exec("SELECT pg_promote(false)")
	s.Await("NOT pg_is_in_recovery()")
}

// Fence makes the transactions of a primary read-only by default, as before a planned switchover.
func (s *Server) Fence() {
	s.t.Helper()
	s.Set("default_transaction_read_only", "on")
}

// Unfence undoes Fence.
func (s *Server) Unfence() {
	s.t.Helper()
	s.Set("default_transaction_read_only", "off")
}

// Set changes a setting for good, and returns once the server has loaded it.
// The value must be spelled as SHOW gives it.
func (s *Server) Set(name, value string) {
	s.t.Helper()
	s.Exec("ALTER SYSTEM SET " + name + " = '" + value + "'")
	s.Exec("SELECT pg_reload_conf()")
	s.Await("current_setting('" + name + "') = '" + value + "'")
}
