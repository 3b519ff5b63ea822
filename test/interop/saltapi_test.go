//go:build interop && linux

package interop

import (
	"bufio"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/login"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const (
	restPassword = "correct horse battery"
	restRules    = `
hooks:
  /: {users: [alice]}
  deploy: {secret_file: secret}
external_auth:
  file:
    ^filename: users
    alice:
      - test.ping
      - test.echo
      - test.arg
      - grains.items
      - '@wheel': ['key\..*']
      - '@runner': [jobs.list_jobs, jobs.list_job, jobs.lookup_jid, test.arg, auth.mk_token]
    bob:
      - test.ping
      - key.print
      - 'scoped-*': [test.echo]
      - '*': [test.arg: {args: ['ok-[0-9]+$'], kwargs: {mode: 'safe$'}}]
      - '@wheel': ['key\.(list_all|finger)$']
      - '@key': ['accept$']
      - '@runner': [jobs.lookup_jid]
`
)

// restFleet is an authority with a salt-api, and two frontends, of which the first was offered a key.
type restFleet struct {
	*fleet
	url, pending string
	masters      []idleMaster
}

func startRESTFleet(t *testing.T) restFleet {
	t.Helper()
	dir, port := t.TempDir(), freePort(t)
	for _, name := range []string{"alice", "bob"} {
		_, err := login.AddUser(filepath.Join(dir, "users"), name, restPassword, false)
		require.NoError(t, err)
	}
	writeFile(t, dir, "secret", hookSecret)
	f := startFleet(t, "--key-type", "ec-p256", "--salt-api-listen", fmt.Sprint(":", port), "--salt-api-auth", writeFile(t, dir, "auth.yaml", restRules))
	masters := []idleMaster{f.addIdleMaster(t, "master1"), f.addIdleMaster(t, "master2")}
	for _, m := range masters {
		writeFile(t, m.pki, "master.pub", fleettest.SaltKey(t, 100))
	}
	pending := leaveKeys(t, masters[0].pki, 1)[0]
	f.awaitPending(t, 1)
	return restFleet{f, "https://" + loopback(port), pending, masters}
}

func TestSaltAPIContract(t *testing.T) {
	t.Parallel()
	script, ok := outsideCheck(t, "salt-api")
	if !ok {
		skipLoudly(t, checksVariable+" is not set")
	}
	f := startRESTFleet(t)
	waitFor(t, "the master's key", func() bool { return strings.Contains(f.cli(t, "salt-key", "-F").stdout, "master.pub") })
	// The script succeeds only if every one of its checks does.
	t.Log(strings.TrimSpace(run(t, script, "--url", f.url, "--ca", f.authority.bundle, "--eauth", "file",
		"--admin", "alice:"+restPassword, "--limited", "bob:"+restPassword).ok(t)))
}

func TestPepperListsAndAcceptsKeys(t *testing.T) {
	t.Parallel()
	need(t, "pepper")
	f := startRESTFleet(t)
	home := t.TempDir()
	writeFile(t, home, ".pepperrc", fmt.Sprintf("[main]\nSALTAPI_URL=%s\nSALTAPI_USER=bob\nSALTAPI_PASS=%s\nSALTAPI_EAUTH=file\n", f.url, restPassword))
	pepper := func(args ...string) result {
		return run(t, "env", append([]string{"HOME=" + home, "SSL_CERT_FILE=" + f.authority.bundle, "salt-pepper", "--client", "wheel"}, args...)...)
	}
	assert.Regexp(t, `"minions_pre": \[\s*"`+f.pending, pepper("key.list_all").ok(t))
	assert.Regexp(t, `"minions": \[\s*"`+f.pending, pepper("key.accept", "match="+f.pending, "include_rejected=False").ok(t))
	pepper("key.delete", "match="+f.pending).fails(t, "Authentication denied")
	assert.Equal(t, "accepted", f.states(t)[f.pending])
}

func TestKeyAcceptedOverRESTReachesEveryMaster(t *testing.T) {
	t.Parallel()
	f := startRESTFleet(t)
	roots := x509.NewCertPool()
	require.True(t, roots.AppendCertsFromPEM([]byte(readFile(t, f.authority.bundle))))
	client := &http.Client{Timeout: 2 * time.Minute, Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}}
	var token string
	send := func(method, path, body string) (*bufio.Scanner, http.Header) {
		request, err := http.NewRequestWithContext(t.Context(), method, f.url+path, strings.NewReader(body))
		require.NoError(t, err)
		request.Header = http.Header{"Content-Type": {"application/x-yaml"}, "X-Auth-Token": {token}}
		response, err := client.Do(request)
		require.NoError(t, err)
		t.Cleanup(func() { _ = response.Body.Close() })
		require.Equal(t, http.StatusOK, response.StatusCode)
		return bufio.NewScanner(response.Body), response.Header
	}
	_, header := send(http.MethodPost, "/login", "{eauth: file, username: alice, password: "+restPassword+"}")
	token = header.Get("X-Auth-Token")
	events, _ := send(http.MethodGet, "/events", "")
	send(http.MethodPost, "/", "{client: wheel, fun: key.accept, match: "+f.pending+"}")

	for !strings.Contains(events.Text(), `"act":"accept"`) {
		require.True(t, events.Scan(), "the stream ended without the key: %v", events.Err())
	}
	assert.Contains(t, events.Text(), `"id":"`+f.pending+`"`)
	for _, m := range f.masters {
		waitFor(t, "the key on "+m.name, func() bool { return exists(filepath.Join(m.pki, "minions", f.pending)) }, m.daemon)
	}
	assert.Contains(t, f.cli(t, "show", f.pending).ok(t), "alice")
}
