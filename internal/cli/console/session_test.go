package console

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyLoopbackIsListenedOn(t *testing.T) {
	for given, want := range map[string]string{
		"127.0.0.1:0": "127.0.0.1:0", ":8142": "127.0.0.1:8142", "localhost:8142": "127.0.0.1:8142", "[::1]:8142": "[::1]:8142",
		"0.0.0.0:8142": "", "[::]:8142": "", "192.0.2.1:8142": "", "pki.example.com:8142": "", "8142": "",
	} {
		got, err := ParseAddress(given)
		assert.Equal(t, want, got, given)
		assert.Equal(t, want == "", err != nil, given)
	}
}

func TestTheLinkWorksOnce(t *testing.T) {
	s := newSite(t)
	assert.Equal(t, http.StatusForbidden, s.get("./").Status)
	assert.Equal(t, http.StatusForbidden, s.get("/enter?code=guess").Status)
	assert.Equal(t, http.StatusForbidden, s.do(s.browser, s.request(t.Context(), http.MethodHead, s.console.Link(), nil)).Status)

	assert.Contains(t, s.get(s.console.Link()).Header.Get("Set-Cookie"), "; HttpOnly; SameSite=Strict")
	assert.Equal(t, http.StatusOK, s.get("./").Status)

	again := s.get(s.console.Link())
	assert.Equal(t, http.StatusForbidden, again.Status)
	assert.Empty(t, again.Header.Get("Set-Cookie"))
	assert.NotContains(t, again.Body, s.console.session.path)
}

func TestTheLinkExpires(t *testing.T) {
	s, reply := newSession("127.0.0.1:8142", time.Now().Add(-LinkLifetime)), httptest.NewRecorder()
	s.enter(reply, httptest.NewRequest(http.MethodGet, s.link(), nil))
	assert.Equal(t, http.StatusForbidden, reply.Code)
}

func TestAnotherPortIsNotSentTheCookie(t *testing.T) {
	s := signedIn(t)
	for _, path := range []string{"/", "/enter", "/static/console.css"} {
		assert.Empty(t, s.browser.Jar.Cookies(&url.URL{Scheme: "http", Host: "127.0.0.1:1", Path: path}), path)
	}
}

func TestADecisionNeedsEveryProof(t *testing.T) {
	s := signedIn(t)
	s.ask("web1")
	f, session := s.forms("./")[0], s.console.session
	f.fields.Set("verb", "admit")
	client := &http.Client{CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	post := func(change func(*http.Request)) int {
		r := s.request(t.Context(), http.MethodPost, f.action, f.fields)
		r.Header.Set("Cookie", cookieName+"=planted; "+cookieName+"="+session.cookie)
		change(r)
		reply := s.do(client, r)
		for name, value := range securityHeaders {
			assert.Equal(t, value, reply.Header.Get(name))
		}
		return reply.Status
	}
	for name, change := range map[string]func(*http.Request){
		"no cookie":      func(r *http.Request) { r.Header.Del("Cookie") },
		"a wrong cookie": func(r *http.Request) { r.Header.Set("Cookie", cookieName+"=planted") },
		"no secret path": func(r *http.Request) { r.URL.Path = "/decide" },
		"another origin": func(r *http.Request) { r.Header.Set("Origin", "http://127.0.0.1:1") },
		"a null origin":  func(r *http.Request) { r.Header.Set("Origin", "null") },
		"another port":   func(r *http.Request) { r.Header.Set("Sec-Fetch-Site", "same-site") },
		"no form token":  func(r *http.Request) { r.Body, r.ContentLength = http.NoBody, 0 },
	} {
		assert.Equal(t, http.StatusForbidden, post(change), name)
	}
	assert.Equal(t, http.StatusMisdirectedRequest, post(func(r *http.Request) { r.Host = "rebound.example.com" }))
	require.Equal(t, []string{"requested"}, s.states("web1"))

	assert.Equal(t, http.StatusSeeOther, post(func(r *http.Request) { r.Header.Set("Origin", session.origin()) }))
	assert.Equal(t, []string{"signed"}, s.states("web1"))
}
