//go:build interop && linux

package interop

import (
	"bufio"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/login"
)

const (
	gatewayMinion   = "web1"
	hookSecret      = "what GitHub and we both know"
	servicePassword = "the-service-password"
	// gatewaySections follow restRules, and first add a user to them.
	gatewaySections = `    carol: [test.ping, '@runner': [test.sleep]]
upstream: {urls: [%q, %q], ca_file: %q, eauth: file, username: gateway, password_file: password}
`
)

// gateway is our salt-api in front of a stock master, minion and salt-api.
type gateway struct {
	*fleet
	url, deployed, passwordFile string
	client                      *http.Client
	daemons                     []*daemon
}

func startGateway(t *testing.T) *gateway {
	t.Helper()
	dir, stockPort, port := t.TempDir(), freePort(t), freePort(t)
	g := &gateway{url: "https://" + loopback(port), deployed: filepath.Join(dir, "deployed")}
	certificate, key := filepath.Join(dir, "stock.crt"), filepath.Join(dir, "stock.key")
	run(t, "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=stock",
		"-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key).ok(t)
	reaction := fmt.Sprintf("deploy: {local.file.write: [{tgt: %s}, {arg: [%q, {{ data['post']['ref'] | json }}]}]}", gatewayMinion, g.deployed)
	m := startMaster(t, "master", settings{
		"worker_threads":        3,
		"rest_cherrypy":         settings{"host": "127.0.0.1", "port": stockPort, "ssl_crt": certificate, "ssl_key": key},
		"netapi_enable_clients": []string{"local", "local_async", "local_batch", "runner", "runner_async", "wheel", "wheel_async"},
		"reactor":               []settings{{"salt/netapi/hook/deploy": []string{writeFile(t, dir, "deploy.sls", reaction)}}},
		"external_auth": settings{"file": settings{
			"^filename": writeFile(t, dir, "stock-users", "gateway:"+servicePassword+"\n"), "gateway": []string{".*", "@runner", "@wheel"},
		}},
	})
	stock := startDaemon(t, "salt-api", "salt-api", "-c", m.dir, "-l", "info")
	minion := startMinion(t, gatewayMinion, m, nil)

	for _, name := range []string{"alice", "bob", "carol"} {
		_, err := login.AddUser(filepath.Join(dir, "users"), name, restPassword, false)
		require.NoError(t, err)
	}
	g.passwordFile = writeFile(t, dir, "password", servicePassword)
	writeFile(t, dir, "secret", hookSecret)
	waitFor(t, "the stock salt-api to listen", func() bool {
		conn, err := net.Dial("tcp", loopback(stockPort))
		return err == nil && conn.Close() == nil
	}, stock)
	// Both URLs lead to the one server, as two names of a master would.
	stockURL := "https://" + loopback(stockPort)
	auth := writeFile(t, dir, "auth.yaml", restRules+fmt.Sprintf(gatewaySections, stockURL, stockURL, certificate))
	g.fleet = startFleet(t, "--key-type", "ec-p256", "--salt-api-listen", loopback(port), "--salt-api-auth", auth)
	frontend := g.addFrontend(t, "master.example.test", m.frontendFlags()...)
	g.daemons = []*daemon{m.daemon, stock, minion.daemon, frontend.daemon}
	g.awaitPending(t, 1, g.daemons...)
	g.cli(t, "accept", gatewayMinion).ok(t)
	waitFor(t, "an answer to test.ping", func() bool { return m.ping(t, gatewayMinion) }, g.daemons...)

	roots := x509.NewCertPool()
	require.True(t, roots.AppendCertsFromPEM([]byte(readFile(t, g.authority.bundle))))
	g.client = &http.Client{Timeout: patience, Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}}
	return g
}

// open posts a JSON body, or without one gets the path, and returns the reply's body.
func (g *gateway) open(t *testing.T, path, body string, header http.Header, status int) io.Reader {
	t.Helper()
	method := http.MethodPost
	if body == "" {
		method = http.MethodGet
	}
	request, err := http.NewRequestWithContext(t.Context(), method, g.url+path, strings.NewReader(body))
	require.NoError(t, err)
	request.Header = header.Clone()
	request.Header.Set("Content-Type", "application/json")
	response, err := g.client.Do(request)
	require.NoError(t, err)
	t.Cleanup(func() { _ = response.Body.Close() })
	if response.StatusCode != status {
		text, _ := io.ReadAll(response.Body)
		t.Fatalf("%s %s: %s: %s", method, path, response.Status, text)
	}
	return response.Body
}

func (g *gateway) send(t *testing.T, path, body string, header http.Header, status int) string {
	t.Helper()
	text, err := io.ReadAll(g.open(t, path, body, header, status))
	require.NoError(t, err)
	return string(text)
}

func (g *gateway) login(t *testing.T, name string) http.Header {
	t.Helper()
	var session struct{ Return []struct{ Token string } }
	credentials := fmt.Sprintf(`{"eauth": "file", "username": %q, "password": %q}`, name, restPassword)
	require.NoError(t, json.NewDecoder(g.open(t, "/login", credentials, http.Header{}, http.StatusOK)).Decode(&session))
	return http.Header{"X-Auth-Token": {session.Return[0].Token}}
}

// readUntil returns a stream up to and with the line that holds text.
func readUntil(t *testing.T, stream io.Reader, text string) string {
	t.Helper()
	var seen strings.Builder
	for lines := bufio.NewScanner(stream); !strings.Contains(lines.Text(), text); seen.WriteString(lines.Text() + "\n") {
		require.True(t, lines.Scan(), "no %s in:\n%s", text, &seen)
	}
	return seen.String()
}

var anyJID = regexp.MustCompile(`\d{20}`)

func TestSaltAPIInFrontOfRealSalt(t *testing.T) {
	need(t, "salt")
	if _, err := exec.LookPath("salt-api"); err != nil {
		skipLoudly(t, "salt-api is not on PATH")
	}
	g := startGateway(t)
	t.Run("a refused login is a finding", g.testRefusedLogin)
	t.Run("pepper", g.testPepper)
	t.Run("signed hook fires a reactor", g.testReactor)
	t.Run("batch", func(t *testing.T) {
		body := `{"client": "local_batch", "tgt": "*", "fun": "test.ping", "batch": "1"}`
		assert.JSONEq(t, `{"return": [{"web1": true}]}`, g.send(t, "/", body, g.login(t, "carol"), http.StatusOK))
	})
	t.Run("timeout leads to the result", g.testTimeout)
	// It comes last, since removing a key makes the minion sign in again.
	t.Run("contract", func(t *testing.T) {
		script, ok := outsideCheck(t, "salt-api")
		if !ok {
			skipLoudly(t, checksVariable+" is not set")
		}
		t.Log(strings.TrimSpace(run(t, script, "--url", g.url, "--ca", g.authority.bundle, "--eauth", "file",
			"--admin", "alice:"+restPassword, "--limited", "bob:"+restPassword, "--minion", gatewayMinion).ok(t)))
	})
}

func (g *gateway) testPepper(t *testing.T) {
	need(t, "pepper")
	home := t.TempDir()
	writeFile(t, home, ".pepperrc", fmt.Sprintf("[main]\nSALTAPI_URL=%s\nSALTAPI_USER=bob\nSALTAPI_PASS=%s\nSALTAPI_EAUTH=file\n", g.url, restPassword))
	pepper := func(args ...string) string {
		return run(t, "env", append([]string{"HOME=" + home, "SSL_CERT_FILE=" + g.authority.bundle, "salt-pepper"}, args...)...).ok(t)
	}
	assert.Contains(t, pepper("*", "test.ping"), `"web1": true`)
	started := pepper("--client", "local_async", "*", "test.ping")
	require.Regexp(t, anyJID, started)
	waitFor(t, "the job's result", func() bool {
		return strings.Contains(pepper("--client", "runner", "jobs.lookup_jid", "jid="+anyJID.FindString(started)), `"web1": true`)
	}, g.daemons...)
}

func (g *gateway) testReactor(t *testing.T) {
	const body = `{"ref": "release-7"}`
	mac := hmac.New(sha256.New, []byte(hookSecret))
	mac.Write([]byte(body))
	signature := hex.EncodeToString(mac.Sum(nil))
	signed := http.Header{"X-Hub-Signature-256": {"sha256=" + signature}}
	stream := g.open(t, "/events", "", g.login(t, "alice"), http.StatusOK)

	g.send(t, "/hook/deploy", `{"ref": "changed"}`, signed, http.StatusUnauthorized)
	g.send(t, "/hook/deploy", body, signed, http.StatusOK)
	seen := readUntil(t, stream, `"return":"Wrote 1 lines`)
	assert.Equal(t, "release-7\n", readFile(t, g.deployed))
	assert.Equal(t, 1, strings.Count(seen, "tag: salt/netapi/hook/deploy\n"), seen)
	assert.NotContains(t, seen, signature)
}

// testTimeout is run by a user who may read no job but her own.
func (g *gateway) testTimeout(t *testing.T) {
	carol := g.login(t, "carol")
	stream := g.open(t, "/events", "", carol, http.StatusOK)
	g.send(t, "/", `{"client": "local", "tgt": "*", "fun": "test.ping", "timeout": 60}`, g.login(t, "bob"), http.StatusOK)
	late := g.send(t, "/", `{"client": "runner", "fun": "test.sleep", "arg": [3], "timeout": 0.1}`, carol, http.StatusGatewayTimeout)
	jid := anyJID.FindString(late)
	require.Contains(t, late, "/jobs/"+jid)

	seen := readUntil(t, stream, `{"tag":"salt/run/`+jid+`/ret"`)
	assert.Equal(t, 1, strings.Count(seen, "tag: salt/run/"+jid+"/new\n"), seen)
	assert.Contains(t, seen, `"user":"carol"`)
	assert.NotContains(t, seen, "gateway")
	assert.NotContains(t, seen, "test.ping")
	job := g.send(t, "/jobs/"+jid, "", carol, http.StatusOK)
	assert.Contains(t, job, "runner.test.sleep")
}

func (g *gateway) testRefusedLogin(t *testing.T) {
	awaitFinding := func(code string, present bool) {
		t.Helper()
		waitFor(t, "the findings to change", func() bool { return strings.Contains(g.cli(t, "doctor", "--json").stdout, code) == present }, g.daemons...)
	}
	awaitFinding("upstream-", false)
	writeFile(t, filepath.Dir(g.passwordFile), filepath.Base(g.passwordFile), "an earlier password")
	awaitFinding("upstream-login", true)
	g.cli(t, "doctor").fails(t, "upstream.password_file")
	assert.Equal(t, "running", g.authority.call(t, http.MethodGet, "/status/v1/simple", "").body)
	writeFile(t, filepath.Dir(g.passwordFile), filepath.Base(g.passwordFile), servicePassword)
	awaitFinding("upstream-", false)
}
