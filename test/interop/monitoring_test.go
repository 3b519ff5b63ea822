//go:build interop && linux

package interop

import (
	"encoding/json"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const alertRules = "../../packaging/prometheus/alerts.yml"

// probe asks a monitoring port. The status is 0 while nothing listens.
func probe(t *testing.T, address, path string) (status int, body string) {
	t.Helper()
	client := http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + address + path)
	if err != nil {
		return 0, ""
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return response.StatusCode, string(text)
}

// awaitSamples returns the first scrape that has all of these lines.
func awaitSamples(t *testing.T, address string, samples ...string) (scrape string) {
	t.Helper()
	for _, sample := range samples {
		waitFor(t, sample, func() bool {
			_, scrape = probe(t, address, "/metrics")
			return strings.Contains(scrape, "\n"+sample+"\n")
		})
	}
	return scrape
}

func TestMonitoringRules(t *testing.T) {
	need(t, "promtool")
	tests := strings.Replace(alertRules, ".yml", "_test.yml", 1)
	run(t, "promtool", "check", "rules", alertRules).ok(t)
	run(t, "promtool", "test", "rules", tests).ok(t)
	for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(readFile(t, alertRules), -1) {
		assert.Contains(t, readFile(t, tests), `"`+alert[1]+`"`, "no test fires this alert")
	}
}

func TestMonitoringAFleet(t *testing.T) {
	need(t, "promtool")
	atAuthority, atFrontend, saltAPI := loopback(freePort(t)), loopback(freePort(t)), freePort(t)
	auth := writeFile(t, t.TempDir(), "auth.yaml", "external_auth:\n  file:\n    ^filename: users\n    deploy: ['@wheel']\n")
	require.NoError(t, os.WriteFile(filepath.Join(filepath.Dir(auth), "users"), nil, 0o600))
	require.NoError(t, os.Chmod(auth, 0o600))
	f := startFleet(t, "--key-type", "ec-p256", "--crl-ttl", "90d", "--metrics-listen", atAuthority, "--salt-api-listen", loopback(saltAPI), "--salt-api-auth", auth)
	frontend := f.addFrontend(t, "front1", "--metrics-listen", atFrontend)
	f.enrol(t, frontend, "private-signed")
	f.enrol(t, frontend, "private-revoked")
	f.cli(t, "revoke", "--wait", "private-revoked").ok(t)
	require.Equal(t, http.StatusOK, f.authority.submit(t, "private-waiting").status)
	f.authority.call(t, "PRIVATE", "/private/path", "")
	salt := &server{port: saltAPI, bundle: f.authority.bundle}
	require.Equal(t, http.StatusUnauthorized, salt.call(t, http.MethodGet, "/keys/private-minion", "").status)

	scrapes := []string{
		awaitSamples(t, atAuthority, "fleetpki_ready 1", "fleetpki_store_up 1",
			`fleetpki_waiting{kind="puppet"} 1`, `fleetpki_waiting{kind="salt"} 0`,
			`fleetpki_hosts{kind="puppet",state="signed"} 1`, `fleetpki_hosts{kind="puppet",state="revoked"} 1`,
			`fleetpki_frontend_connected{frontend="front1"} 1`, `fleetpki_frontend_lag_changes{frontend="front1"} 0`,
			`fleetpki_frontend_in_step{frontend="front1"} 1`,
			`fleetpki_requests_total{api="grpc",code="OK",outcome="ok",route="AdminService/Sign"} 2`,
			`fleetpki_requests_total{api="puppet",code="404",outcome="refused",route="other"} 1`,
			`fleetpki_requests_total{api="salt-api",code="401",outcome="refused",route="GET /keys"} 1`),
		awaitSamples(t, atFrontend, "fleetpki_ready 1", "fleetpki_replica_link_up 1",
			`fleetpki_requests_total{api="puppet",code="200",outcome="ok",route="PUT certificate_request/"} 2`),
	}
	f.authority.stop(t)
	scrapes = append(scrapes, awaitSamples(t, atFrontend, "fleetpki_replica_link_up 0", "fleetpki_ready 1",
		`fleetpki_replica_findings{code="frontend-connection",level="fault"} 1`))
	frontend.stop(t)
	f.authority.start(t)
	scrapes = append(scrapes, awaitSamples(t, atAuthority, `fleetpki_frontend_connected{frontend="front1"} 0`,
		`fleetpki_findings{code="frontend-connection",frontend="front1",level="fault"} 1`, "fleetpki_hosts_expired 0"))

	for _, scrape := range scrapes {
		assert.NotContains(t, strings.ToLower(scrape), "private")
		check := command(t.Context(), "promtool", "check", "metrics")
		check.Stdin = strings.NewReader(scrape)
		output, err := check.CombinedOutput()
		require.NoError(t, err, "%s", output)
	}
	assert.Regexp(t, `\nfleetpki_signing_duration_seconds_count [1-9]`, scrapes[0])
	assert.Regexp(t, `\nfleetpki_commit_duration_seconds_count [1-9]`, scrapes[0])
	for _, file := range []string{alertRules, "../../docs/monitoring.md"} {
		names := regexp.MustCompile(`fleetpki_\w+`).FindAllString(readFile(t, file), -1)
		require.NotEmpty(t, names)
		for _, name := range names {
			assert.Regexp(t, `\n`+name+`(_count)?[ {]`, strings.Join(scrapes, "\n"), "%s names it", file)
		}
	}
}

// supervised is a server that runs as under systemd, with a JSON log.
type supervised struct {
	*daemon
	monitoring, stderr string
	notifications      net.PacketConn
}

func supervise(t *testing.T, args ...string) supervised {
	t.Helper()
	dir := shortTempDir(t)
	socket, err := net.ListenPacket("unixgram", filepath.Join(dir, "notify"))
	require.NoError(t, err)
	t.Cleanup(func() { socket.Close() })
	s := supervised{monitoring: loopback(freePort(t)), stderr: filepath.Join(dir, "stderr"), notifications: socket}
	s.daemon = startDaemon(t, args[0], "sh", append(append(
		[]string{"-c", `NOTIFY_SOCKET="$0/notify" exec "$@" 2>"$0/stderr"`, dir, os.Getenv(binaryVariable)}, args...),
		"--listen", "127.0.0.1:0", "--metrics-listen", s.monitoring, "--stop-delay", "1h", "--log-format", "json", "--log-level", "debug")...)
	return s
}

func (s supervised) expect(t *testing.T, notification string, readiness int) {
	t.Helper()
	require.NoError(t, s.notifications.SetReadDeadline(time.Now().Add(patience)))
	message := make([]byte, 64)
	n, _, err := s.notifications.ReadFrom(message)
	require.NoError(t, err)
	require.Equal(t, notification, string(message[:n]))
	waitFor(t, "/readyz to follow "+notification, func() bool {
		status, _ := probe(t, s.monitoring, "/readyz")
		return status == readiness
	}, s.daemon)
	status, _ := probe(t, s.monitoring, "/healthz")
	require.Equal(t, http.StatusOK, status)
}

func requireJSONLines(t *testing.T, log string) {
	t.Helper()
	require.NotEmpty(t, log)
	for line := range strings.Lines(log) {
		var record struct{ Level string }
		require.NoError(t, json.Unmarshal([]byte(line), &record), line)
		require.NotEmpty(t, record.Level, line)
	}
}

func TestMonitoringUnderSystemd(t *testing.T) {
	dir, grpc := filepath.Join(t.TempDir(), "authority"), loopback(freePort(t))
	authority := supervise(t, "serve", "--init", "--key-type", "ec-p256", "--dir", dir, "--grpc-listen", grpc)
	authority.expect(t, "READY=1", http.StatusOK)
	token := fleetpki(t, dir, "token", "create", "--role", "frontend", "--name", "front1").ok(t)
	frontend := supervise(t, "frontend", "--dir", filepath.Join(t.TempDir(), "frontend"), "--authority", grpc,
		"--token-file", writeFile(t, t.TempDir(), "token", token))
	frontend.expect(t, "READY=1", http.StatusOK)

	for _, s := range []supervised{frontend, authority} {
		require.NoError(t, syscall.Kill(s.pid, syscall.SIGTERM))
		s.expect(t, "STOPPING=1", http.StatusServiceUnavailable)
		s.end(t, syscall.SIGTERM) // A second signal cuts the delay short.
		requireJSONLines(t, readFile(t, s.stderr))
		assert.Contains(t, readFile(t, s.stderr), `"library":"grpc"`)
	}
}

func TestSystemdHearsOfAFailedReload(t *testing.T) {
	dir := t.TempDir()
	authority := supervise(t, "serve", "--init", "--key-type", "ec-p256", "--dir", filepath.Join(dir, "authority"),
		"--grpc-listen", "127.0.0.1:0", "--config", writeFile(t, dir, "config", "cert-ttl: 1y"))
	authority.expect(t, "READY=1", http.StatusOK)
	for _, step := range [][2]string{{"cert-tll: 2y", "STATUS=The last reload failed; see the log"}, {"cert-ttl: 2y", "STATUS="}} {
		writeFile(t, dir, "config", step[0])
		require.NoError(t, syscall.Kill(authority.pid, syscall.SIGHUP))
		authority.expect(t, step[1], http.StatusOK)
	}
	authority.kill(t)
}

// The units restart after anything but status 2.
func TestACrashIsNotTakenForWrongUsage(t *testing.T) {
	dir, grpc := filepath.Join(t.TempDir(), "authority"), loopback(freePort(t))
	authority := supervise(t, "serve", "--init", "--key-type", "ec-p256", "--dir", dir, "--grpc-listen", grpc)
	authority.expect(t, "READY=1", http.StatusOK)
	token := fleetpki(t, dir, "token", "create", "--role", "frontend", "--name", "front1").ok(t)
	frontend := supervise(t, "frontend", "--dir", filepath.Join(t.TempDir(), "frontend"), "--authority", grpc,
		"--token-file", writeFile(t, t.TempDir(), "token", token))
	frontend.expect(t, "READY=1", http.StatusOK)

	for _, s := range []supervised{frontend, authority} {
		s.end(t, syscall.SIGABRT)
		require.EqualError(t, s.err, "signal: aborted", "with no core dumped")
		assert.Contains(t, readFile(t, s.stderr), "goroutine ")
	}
}

func TestMonitoringAFailedStart(t *testing.T) {
	result := fleetpki(t, t.TempDir(), "serve", "--log-format", "json", "--store", "postgres://user:secret@"+loopback(freePort(t))+"/pki")
	assert.Equal(t, 1, result.code)
	assert.Contains(t, result.stderr, `"level":"WARN","msg":"a password in the store's URL`)
	assert.Contains(t, result.stderr, `"level":"ERROR","msg":"cannot go on"`)
	requireJSONLines(t, result.stderr)

	fleetpki(t, t.TempDir(), "serve", "--metrics-listen", "9140").fails(t, "give --metrics-listen as HOST:PORT")
}
