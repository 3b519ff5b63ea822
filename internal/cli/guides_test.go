//go:build unix

package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
	"github.com/rogpeppe/go-internal/txtar"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/manualtest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

const scenes = "testdata/guides"

// TestGuides runs every sh block of every page in docs, from the top of the page down, beside an
// authority. A script in testdata/guides with the page's name sets another scene, and checks the
// outcome. Whatever blocks it has not asked for run at its end, so none can be left out.
func TestGuides(t *testing.T) {
	unused, err := filepath.Glob(scenes + "/*")
	require.NoError(t, err)
	for path, page := range manualPages(t) {
		name := strings.TrimSuffix(filepath.Base(path), ".md")
		hasCommands := slices.ContainsFunc(page.Blocks, func(b manualtest.Block) bool { return b.Language == "sh" })
		// The README's blocks need real agents, so test/interop runs them. Those of performance.md are benchmarks.
		if filepath.Base(filepath.Dir(path)) != "docs" || !hasCommands || name == "performance" {
			continue
		}
		scene, script := filepath.Join(scenes, name+".txtar"), txtar.Parse([]byte("authority\n"))
		if i := slices.Index(unused, scene); i >= 0 {
			unused = slices.Delete(unused, i, i+1)
			script, err = txtar.ParseFile(scene)
			require.NoError(t, err)
		}
		script.Comment = append(script.Comment, "guide\n"...)
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			runGuide(t, page, script)
		})
	}
	assert.Empty(t, unused, "these scripts belong to no page")
}

func runGuide(t *testing.T, page manualtest.Page, script *txtar.Archive) {
	t.Helper()
	file := filepath.Join(t.TempDir(), "page.txtar")
	require.NoError(t, os.WriteFile(file, txtar.Format(script), 0o600))
	compiler := httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	compiler.Config.ErrorLog = log.New(io.Discard, "", 0) // A frontend's probes break off handshakes.
	compiler.StartTLS()
	t.Cleanup(compiler.Close)
	issuer, database := fleettest.ServeIssuer(t), ""
	if strings.Contains(page.Prose, "`$URL`") {
		database = pgtest.Start(t).NewDatabase()
	}
	g := &guide{blocks: page.Blocks, issuer: issuer, compiler: compiler.Listener.Addr().String()}
	testscript.Run(t, testscript.Params{
		Files:               []string{file},
		RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			env.Setenv("FLEETPKI_DIR", "ca")
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			env.Setenv("URL", database)
			env.Setenv("OCSP", fleettest.ReservePort(t))
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"guide":      g.cmdGuide,
			"jwt":        g.cmdJWT,
			"saltmaster": cmdSaltMaster,
			"authority":  cmdAuthority,
			"start":      cmdStart,
			"halt":       cmdHalt,
			"capture":    cmdCapture,
			"eventually": cmdEventually,
			"submit":     cmdSubmit,
			"knock":      cmdKnock,
		},
	})
}

// guide follows one page. Only places change: addresses become the test's own, and system paths move under $WORK.
type guide struct {
	blocks   []manualtest.Block // those that are still to run
	issuer   *fleettest.Issuer
	compiler string
}

var (
	systemPath = regexp.MustCompile(`([ =])/(etc|media|root|run|srv|usr/local|var)/`)
	issuerURL  = regexp.MustCompile(`issuer: "https://[^"]*"`)
	// ownFile is the first line of a block that shows one of fleetpki's files.
	ownFile    = regexp.MustCompile(`^# (policy\.yaml|/etc/fleetpki/\S+)\n`)
	serverLine = regexp.MustCompile(`^fleetpki (serve|frontend)\b`)
	// elsewhere is what a line must not do once it has been moved into the test.
	elsewhere = regexp.MustCompile(`example\.com:\d|:\d{4}\b|systemctl`)
)

// guide [TEXT] goes on through the page's next sh block that holds TEXT, or else to the end of the page.
func (g *guide) cmdGuide(ts *testscript.TestScript, _ bool, args []string) {
	for len(g.blocks) > 0 {
		block := g.blocks[0]
		g.blocks = g.blocks[1:]
		if file := ownFile.FindStringSubmatch(block.Text); file != nil {
			writeInScript(ts, strings.TrimPrefix(file[1], "/"), g.move(ts, block.Text))
		}
		if block.Language != "sh" {
			continue
		}
		for _, line := range block.Lines {
			runFromGuide(ts, g.move(ts, line))
		}
		if len(args) > 0 && strings.Contains(strings.Join(block.Lines, "\n"), args[0]) {
			return
		}
	}
	if len(args) > 0 {
		ts.Fatalf("no further sh block holds %q; change this script along with the page", args[0])
	}
}

func (g *guide) move(ts *testscript.TestScript, text string) string {
	const authority = "fleetpki serve --config /etc/fleetpki/authority.yaml"
	text = strings.NewReplacer(
		"puppet.example.com:8140", ts.Getenv("CA"),
		"http://ca.example.com:8888", "http://"+ts.Getenv("OCSP"),
		"--ocsp-listen :8888", "--ocsp-listen "+ts.Getenv("OCSP"),
		"ca.example.com:8141", ts.Getenv("GRPC"),
		"127.0.0.1:18140", g.compiler,
		"127.0.0.1:8140", g.compiler,
		"listen :8142", "listen 127.0.0.1:0",
		"listen :8000", "listen 127.0.0.1:0",
		"-o puppetdb -g puppetdb ", "",
		// These stand in for systemd, with the commands of the packaged units.
		"systemctl enable --now fleetpki-authority", authority,
		"systemctl start fleetpki-authority", authority,
		"systemctl stop fleetpki-authority", "halt",
		"systemctl enable --now fleetpki-frontend", "fleetpki frontend --config /etc/fleetpki/frontend.yaml",
		"systemctl re", "echo re",
	).Replace(issuerURL.ReplaceAllString(text, "issuer: "+g.issuer.URL))
	// The test's own ports have five digits.
	if elsewhere.MatchString(text) {
		ts.Fatalf("this would reach outside the test: %s", text)
	}
	return systemPath.ReplaceAllString(text, "${1}"+ts.Getenv("WORK")+"/$2/")
}

// runFromGuide gives a frontend and an admin's login directories of their own, as on their own machines.
func runFromGuide(ts *testscript.TestScript, line string) {
	ts.Logf("$ %s", line)
	switch server := serverLine.FindStringSubmatch(line); {
	case line == "halt":
		cmdHalt(ts, false, []string{"CA"})
	case server != nil:
		startFromGuide(ts, server[1], line)
	case strings.HasPrefix(line, "fleetpki block"):
		ts.Check(ts.Exec("sh", "-ec", "FLEETPKI_DIR=frontend "+line))
	case strings.HasPrefix(line, "fleetpki login"):
		ts.Check(ts.Exec("sh", "-ec", "FLEETPKI_DIR=laptop "+line))
	default:
		ts.Check(ts.Exec("sh", "-ec", line))
	}
}

// startFromGuide starts a server as CA or FRONTEND, in place of one that runs under that name.
// An authority keeps the gRPC address of the one before it, where frontends look for it.
func startFromGuide(ts *testscript.TestScript, role, line string) {
	if ts.Getenv("GRPC") == "" {
		ts.Setenv("GRPC", fleettest.ReservePort(scriptT{ts}))
	}
	args := []string{"CA", "FLEETPKI_GRPC_LISTEN=" + ts.Getenv("GRPC")}
	if role == "frontend" {
		args = []string{"FRONTEND", "FLEETPKI_DIR=frontend"}
	}
	if name := args[0]; ts.Getenv(name+"_PID") != "" && ts.ReadFile(name+".status") == "" {
		cmdHalt(ts, false, []string{name})
	}
	if _, err := os.Stat(ts.MkAbs("etc/fleetpki/authority.yaml")); err != nil {
		packaged, err := os.ReadFile("../../packaging/config/authority.yaml")
		ts.Check(err)
		writeInScript(ts, "etc/fleetpki/authority.yaml", string(packaged))
	}
	ts.Check(ts.Exec("sh", "-ec", `printf '%s\n' `+strings.TrimPrefix(line, "fleetpki ")))
	args = append(args, "FLEETPKI_LISTEN=127.0.0.1:0", "PATH="+ts.Getenv("PATH"))
	cmdStart(ts, false, append(args, strings.Split(strings.TrimSpace(ts.ReadFile("stdout")), "\n")...))
}

// jwt CLAIMS installs the guides' print-jwt, for claims in JSON, and sets $FINGERPRINT.
func (g *guide) cmdJWT(ts *testscript.TestScript, _ bool, args []string) {
	var claims fleettest.Claims
	ts.Check(json.Unmarshal([]byte(args[0]), &claims))
	writeInScript(ts, "usr/local/bin/print-jwt", "#!/bin/sh\n"+g.issuer.Command(claims)+"\n")
	ts.Check(ts.Exec("chmod", "+x", "usr/local/bin/print-jwt"))
	ts.Check(ts.Exec("fleetpki", "ca", "fingerprint"))
	ts.Setenv("FINGERPRINT", strings.TrimSpace(ts.ReadFile("stdout")))
}

// saltmaster plays a master whose config is the guides' /etc/salt/master, and whose pki_dir is pki.
func cmdSaltMaster(ts *testscript.TestScript, _ bool, _ []string) {
	for _, dir := range []string{"pki/minions", "pki/minions_pre", "pki/minions_denied", "pki/minions_rejected", "cache"} {
		ts.Check(os.MkdirAll(ts.MkAbs(dir), 0o700))
	}
	me, err := user.Current()
	ts.Check(err)
	writeInScript(ts, "etc/salt/master", fmt.Sprintf("%scachedir: %q\nsock_dir: %q\nuser: %q\nid: salt1\n",
		fleettest.SaltConfig(ts.MkAbs("pki")), ts.MkAbs("cache"), playSaltMaster(ts, "cache"), me.Username))
}

func writeInScript(ts *testscript.TestScript, name, text string) {
	ts.Check(os.MkdirAll(filepath.Dir(ts.MkAbs(name)), 0o700))
	ts.Check(os.WriteFile(ts.MkAbs(name), []byte(text), 0o600))
}
