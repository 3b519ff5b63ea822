package cli

import (
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

func TestStoreScript(t *testing.T) {
	server := pgtest.Start(t)
	testscript.Run(t, testscript.Params{
		Dir:                 "testdata/postgres",
		RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			env.Setenv("FLEETPKI_DIR", "ca")
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			env.Setenv("MOVED", server.NewDatabase())
			env.Setenv("IMPORTED", server.NewDatabase())
			env.Setenv("WITH_PASSWORD", strings.Replace(server.NewDatabase(), "@", ":"+pgtest.Password+"@", 1))
			env.Setenv("PASSWORD", pgtest.Password)
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"exits": cmdExits, "capture": cmdCapture, "start": cmdStart, "authority": cmdAuthority, "halt": cmdHalt, "hangup": cmdHangup, "submit": cmdSubmit,
		},
	})
}
