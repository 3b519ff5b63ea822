package saltapi_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

// slowMaster starts jobs, and knows each as the service account's, but times out on a call that waits.
func slowMaster(w http.ResponseWriter, r *http.Request) {
	var calls []struct{ Client, JID string }
	_ = json.NewDecoder(r.Body).Decode(&calls)
	w.Header().Set("Content-Type", "application/json")
	jid, isJob := strings.CutPrefix(r.URL.Path, "/jobs/")
	switch {
	case r.URL.Path == "/login":
		_, _ = io.WriteString(w, `{"return": [{"token": "0123456789abcdef0123456789abcdef01234567", "start": 1, "expire": 9999999999}]}`)
	case r.URL.Path == "/events":
		w.WriteHeader(http.StatusNotFound)
	case isJob:
		_, _ = fmt.Fprintf(w, `{"info": [{"jid": %q, "User": "service"}], "return": [{"web1": {"User": 18446744073709551617}}]}`, jid)
	case calls[0].JID == "":
		_, _ = io.WriteString(w, `{"return": [{}]}`)
	case calls[0].Client == "local_async":
		_, _ = fmt.Fprintf(w, `{"return": [{"jid": %q, "minions": ["web1"]}]}`, calls[0].JID)
	default:
		w.WriteHeader(http.StatusGatewayTimeout)
	}
}

// upstreamAt starts masters, and returns the part of an auth file that names them.
func upstreamAt(t *testing.T, handlers ...http.HandlerFunc) string {
	t.Helper()
	var master *httptest.Server
	var urls []string
	for _, handler := range handlers {
		master = httptest.NewTLSServer(handler)
		t.Cleanup(master.Close)
		urls = append(urls, strconv.Quote(master.URL))
	}
	dir := t.TempDir()
	return fmt.Sprintf("upstream: {urls: [%s], ca_file: %q, eauth: pam, username: service, password_file: %q}", strings.Join(urls, ", "),
		write(t, filepath.Join(dir, "ca.pem"), string(ca.EncodeCertificates(master.Certificate()))), write(t, filepath.Join(dir, "password"), password))
}

func TestJobsBelongToTheirUsers(t *testing.T) {
	a := startAPI(t, rules+upstreamAt(t, slowMaster))
	alice, bob := a.login("alice"), a.login("bob")
	link := func(r reply, status int) string {
		require.Equal(t, status, r.status, r.body)
		var body struct {
			Links struct{ Jobs []struct{ Href string } } `json:"_links"`
		}
		require.NoError(t, json.Unmarshal([]byte(r.body), &body))
		require.Len(t, body.Links.Jobs, 1)
		return "GET " + body.Links.Jobs[0].Href
	}
	const ping = `{"client": "local", "tgt": "*", "fun": "test.ping"}`

	bobs := link(a.send("POST /minions", bob, ping), http.StatusAccepted)
	for _, token := range []string{alice, bob} {
		assert.Regexp(t, `"User":"bob".*"User":18446744073709551617`, a.send(bobs, token, "").body)
	}

	late := a.send("POST /", alice, "["+listAll+","+ping+"]")
	alices := link(late, http.StatusGatewayTimeout)
	assert.Regexp(t, `"completed":\[.*key.list_all.*"jid":"\d{20}"`, late.body)
	assert.Contains(t, a.send(alices, alice, "").body, `"User":"alice"`)
	assert.Equal(t, http.StatusUnauthorized, a.send(alices, bob, "").status)
}

func TestTheAuthoritysStatusFollowsTheUpstreamOfTheAuthFile(t *testing.T) {
	a := startAPI(t, rules+upstreamAt(t, http.NotFound))
	awaitCodes := func(want ...string) {
		t.Helper()
		require.EventuallyWithT(t, func(c *assert.CollectT) {
			status, err := a.authority.OwnStatus(t.Context())
			require.NoError(c, err)
			var codes []string
			for _, found := range status.GetFindings() {
				codes = append(codes, found.GetCode())
			}
			assert.Equal(c, want, codes)
		}, time.Minute, 10*time.Millisecond)
	}
	awaitCodes("upstream-reply")
	write(t, a.authFile, rules+upstreamAt(t, slowMaster))
	require.NoError(t, a.Reload())
	awaitCodes()
}
