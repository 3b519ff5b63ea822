//go:build unix

package cli

import (
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/fleetpki/fleetpki/test/support/manualtest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

// TestGuides runs the guides' own sh blocks. The scripts only set the scene, and check the outcome.
func TestGuides(t *testing.T) {
	compiler := httptest.NewTLSServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(compiler.Close)
	runGuides(t, "testdata/guides", func(env *testscript.Env) { env.Setenv("COMPILER", compiler.URL) })
}

func TestGuidesOnPostgreSQL(t *testing.T) {
	server := pgtest.Start(t)
	runGuides(t, "testdata/guides/postgres", func(env *testscript.Env) { env.Setenv("URL", server.NewDatabase()) })
}

func runGuides(t *testing.T, dir string, prepare func(*testscript.Env)) {
	t.Helper()
	testscript.Run(t, testscript.Params{
		Dir:                 dir,
		RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			env.Setenv("FLEETPKI_DIR", "ca")
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			prepare(env)
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"guide":     cmdGuide,
			"authority": cmdAuthority,
			"start":     cmdStart,
			"frontend":  cmdFrontend,
			"halt":      cmdHalt,
			"submit":    cmdSubmit,
		},
	})
}

var (
	systemPath = regexp.MustCompile(`([ =])/(etc|media|root|run|usr/local|var)/`)
	serverLine = regexp.MustCompile(`^fleetpki (serve|frontend)\b`)
	// elsewhere is what a line must not do once it has been moved into the test.
	elsewhere = regexp.MustCompile(`example\.com:\d|:\d{4}\b|systemctl`)
)

// guide PAGE TEXT runs the first sh block of docs/PAGE.md that holds TEXT. Only
// places change: addresses become the test's own, and system paths move under $WORK.
func cmdGuide(ts *testscript.TestScript, _ bool, args []string) {
	script, err := manualtest.Script(filepath.Join("../../docs", args[0]+".md"), args[1])
	ts.Check(err)
	script = strings.NewReplacer(
		"ca.example.com:8140", "$CA",
		"puppet.example.com:8140", "$CA",
		"http://ca.example.com:8888", "https://$CA",
		"ca.example.com:8141", "$GRPC",
		"https://127.0.0.1:18140", "$COMPILER",
		"listen :8142", "listen 127.0.0.1:0",
		"listen :8000", "listen 127.0.0.1:0",
		"systemctl reload", "echo reload",
	).Replace(systemPath.ReplaceAllString(script, `$1"$$WORK"/$2/`))

	for line := range strings.SplitSeq(script, "\n") {
		ts.Logf("$ %s", line)
		switch server := serverLine.FindStringSubmatch(line); {
		case elsewhere.MatchString(line):
			ts.Fatalf("this line would reach outside the test")
		case server != nil:
			startFromGuide(ts, server[1], line)
		case strings.HasPrefix(line, "fleetpki login"):
			ts.Check(ts.Exec("sh", "-ec", "FLEETPKI_DIR=laptop "+line))
		default:
			ts.Check(ts.Exec("sh", "-ec", line))
		}
	}
}

// startFromGuide starts a server on free ports. A frontend gets a directory of its own, as on its own machine.
func startFromGuide(ts *testscript.TestScript, role, line string) {
	ts.Check(ts.Exec("sh", "-ec", `printf '%s\n' `+strings.TrimPrefix(line, "fleetpki ")))
	args := []string{"CA", "FLEETPKI_GRPC_LISTEN=127.0.0.1:0"}
	if role == "frontend" {
		args = []string{"FRONTEND", "FLEETPKI_DIR=frontend"}
	}
	args = append(args, "FLEETPKI_LISTEN=127.0.0.1:0", "PATH="+ts.Getenv("PATH"))
	cmdStart(ts, false, append(args, strings.Split(strings.TrimSpace(ts.ReadFile("stdout")), "\n")...))
}
