package cli

import (
	"errors"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/fleetpki/fleetpki/test/support/pgtest"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// waitLimit bounds a wait that has gone wrong. No test passes by being fast.
const waitLimit = time.Minute

func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){"fleetpki": Main, "salt-key": Main})
}

func TestScripts(t *testing.T) { runScripts(t, "testdata", func(*testscript.Env) {}) }

func TestStoreScript(t *testing.T) {
	server := pgtest.Start(t)
	runScripts(t, "testdata/postgres", func(env *testscript.Env) {
		env.Setenv("MOVED", server.NewDatabase())
		env.Setenv("IMPORTED", server.NewDatabase())
		env.Setenv("WITH_PASSWORD", strings.Replace(server.NewDatabase(), "@", ":"+pgtest.Password+"@", 1))
		env.Setenv("PASSWORD", pgtest.Password)
	})
}

func runScripts(t *testing.T, dir string, prepare func(*testscript.Env)) {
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
		Condition: func(name string) (bool, error) {
			if name != "root" {
				return false, errors.New("unknown condition " + name)
			}
			return os.Geteuid() == 0, nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"exits":      cmdExits,
			"capture":    cmdCapture,
			"eventually": cmdEventually,
			"start":      cmdStart,
			"authority":  cmdAuthority,
			"frontend":   cmdFrontend,
			"halt":       cmdHalt,
			"hangup":     cmdHangup,
			"submit":     cmdSubmit,
			"get":        cmdGet,
			"knock":      cmdKnock,
			"obey":       cmdObey,
		},
	})
}

// exits CODE ARG... runs fleetpki and checks its exit status.
func cmdExits(ts *testscript.TestScript, _ bool, args []string) {
	err := ts.Exec("fleetpki", args[1:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || strconv.Itoa(exit.ExitCode()) != args[0] {
		ts.Fatalf("want exit status %s, got %v", args[0], err)
	}
}

// capture VAR REGEXP sets VAR to the first group that matches in stdout.
func cmdCapture(ts *testscript.TestScript, _ bool, args []string) {
	match := regexp.MustCompile("(?m)" + args[1]).FindStringSubmatch(ts.ReadFile("stdout"))
	if match == nil {
		ts.Fatalf("no match for %s in stdout", args[1])
	}
	ts.Setenv(args[0], match[1])
}

// obey has a shell run each command that the last one's stderr suggested on a line of its own.
func cmdObey(ts *testscript.TestScript, _ bool, _ []string) {
	commands := regexp.MustCompile(`(?m)^  (\S*fleetpki .*)$`).FindAllStringSubmatch(ts.ReadFile("stderr"), -1)
	if len(commands) == 0 {
		ts.Fatalf("no command was suggested")
	}
	for _, command := range commands {
		ts.Check(ts.Exec("sh", "-c", command[1]))
	}
}

// eventually REGEXP ARG... runs fleetpki until its stdout matches.
func cmdEventually(ts *testscript.TestScript, _ bool, args []string) {
	want := regexp.MustCompile("(?m)" + args[0])
	poll(ts, args[0], func() bool {
		return ts.Exec("fleetpki", args[1:]...) == nil && want.MatchString(ts.ReadFile("stdout"))
	})
}

func poll(ts *testscript.TestScript, what string, done func() bool) {
	for deadline := time.Now().Add(waitLimit); !done(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			ts.Fatalf("gave up waiting for %s", what)
		}
	}
}

var (
	puppetAddress = regexp.MustCompile(`(?:Puppet CA API +|"listen":")(127\.0\.0\.1:\d+|off)["\n]`)
	grpcAddress   = regexp.MustCompile(`(?:gRPC +|"grpc_listen":")(127\.0\.0\.1:\d+)["\n]`)
)

// start NAME [VAR=VALUE]... ARG... runs a server until halt or the script's end,
// with its output in NAME.out and NAME.log. Once it is ready, $NAME is its Puppet
// address, and $GRPC an authority's other one.
func cmdStart(ts *testscript.TestScript, _ bool, args []string) {
	name, args := args[0], args[1:]
	server := exec.Command("fleetpki")
	for _, key := range []string{"FLEETPKI_DIR", "GORACE", "GOCOVERDIR"} {
		server.Env = append(server.Env, key+"="+ts.Getenv(key))
	}
	server.Env = append(server.Env, "SALT_CONFIG_DIR="+ts.MkAbs(name+"-conf"))
	for ; strings.Contains(args[0], "="); args = args[1:] {
		server.Env = append(server.Env, args[0])
	}
	server.Dir, server.Args = ts.MkAbs("."), append(server.Args, args...)
	for i, arg := range args {
		// After a halt, a script may start a server there again, or count on a refusal.
		if arg == "127.0.0.1:0" {
			server.Args[i+1] = fleettest.ReservePort(scriptT{ts})
		}
	}
	server.Stdout, server.Stderr = createFile(ts, name+".out"), createFile(ts, name+".log")
	ts.Check(server.Start())
	ts.Setenv(name+"_PID", strconv.Itoa(server.Process.Pid))
	ended, status := make(chan struct{}), createFile(ts, name+".status")
	go func() {
		defer close(ended)
		_ = server.Wait()
		_, _ = status.WriteString(server.ProcessState.String())
	}()
	ts.Defer(func() {
		_ = server.Process.Kill()
		<-ended
	})

	poll(ts, name+" to be ready", func() bool {
		if status := ts.ReadFile(name + ".status"); status != "" {
			ts.Fatalf("%s ended with %s:\n%s", name, status, ts.ReadFile(name+".log"))
		}
		return puppetAddress.MatchString(ts.ReadFile(name + ".out"))
	})
	banner := ts.ReadFile(name + ".out")
	ts.Setenv(name, puppetAddress.FindStringSubmatch(banner)[1])
	if match := grpcAddress.FindStringSubmatch(banner); match != nil {
		ts.Setenv("GRPC", match[1])
	}
}

func createFile(ts *testscript.TestScript, name string) *os.File {
	file, err := os.Create(ts.MkAbs(name))
	ts.Check(err)
	ts.Defer(func() { _ = file.Close() })
	return file
}

// authority [ARG]... starts an authority named CA, with a CA that is quick to make.
func cmdAuthority(ts *testscript.TestScript, _ bool, args []string) {
	cmdStart(ts, false, append(strings.Fields("CA serve --init --key-type ec-p256 --listen 127.0.0.1:0 --grpc-listen 127.0.0.1:0"), args...))
}

// frontend NAME joins and starts a frontend beside the pki_dir NAME-pki, whose master
// has the sock_dir $NAME_SOCK and the config NAME-conf/master.
func cmdFrontend(ts *testscript.TestScript, _ bool, args []string) {
	name := args[0]
	ts.Check(ts.Exec("fleetpki", "token", "create", "--role", "frontend", "--name", name, "--alt-name", "localhost"))
	ts.Check(os.WriteFile(ts.MkAbs(name+".token"), []byte(ts.ReadFile("stdout")), 0o600))
	for _, dir := range []string{"-pki/minions", "-pki/minions_pre", "-pki/minions_denied", "-pki/minions_rejected", "-cache"} {
		ts.Check(os.MkdirAll(ts.MkAbs(name+dir), 0o700))
	}
	ts.Check(os.MkdirAll(ts.MkAbs(name+"-conf"), 0o700))
	ts.Check(os.WriteFile(ts.MkAbs(name+"-conf/master"), fleettest.SaltConfig(ts.MkAbs(name+"-pki")), 0o600))
	ts.Setenv(name+"_SOCK", playSaltMaster(ts, name+"-cache"))
	cmdStart(ts, false, []string{
		name, "frontend", "--dir", name + "-data", "--authority", ts.Getenv("GRPC"), "--token-file", name + ".token",
		"--listen", "127.0.0.1:0", "--salt-pki-dir", name + "-pki", "--salt-cache-dir", name + "-cache", "--salt-sock-dir", ts.Getenv(name + "_SOCK"),
	})
}

// halt NAME sends a server SIGTERM, and checks that it ends in success.
func cmdHalt(ts *testscript.TestScript, _ bool, args []string) {
	name := args[0]
	signalServer(ts, name, syscall.SIGTERM)
	poll(ts, name+" to stop", func() bool { return ts.ReadFile(name+".status") != "" })
	if status := ts.ReadFile(name + ".status"); status != "exit status 0" {
		ts.Fatalf("%s ended with %s:\n%s", name, status, ts.ReadFile(name+".log"))
	}
}

// hangup NAME sends a server SIGHUP, and puts what it then logs in stdout.
func cmdHangup(ts *testscript.TestScript, _ bool, args []string) {
	log := args[0] + ".log"
	before := len(ts.ReadFile(log))
	signalServer(ts, args[0], syscall.SIGHUP)
	poll(ts, "a reload", func() bool { return strings.Contains(ts.ReadFile(log)[before:], "reloaded") })
	_, err := ts.Stdout().Write([]byte(ts.ReadFile(log)[before:]))
	ts.Check(err)
}

func signalServer(ts *testscript.TestScript, name string, signal os.Signal) {
	pid, err := strconv.Atoi(ts.Getenv(name + "_PID"))
	ts.Check(err)
	process, err := os.FindProcess(pid)
	ts.Check(err)
	ts.Check(process.Signal(signal))
}
