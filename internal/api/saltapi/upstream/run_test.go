package upstream_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const pong = `{"return": [{"web1": true}]}`

func TestBadConfigurationNamesTheFix(t *testing.T) {
	s := startSalt(t, nil)
	for want, change := range map[string]func(*upstream.Config){
		"urls is empty":       func(c *upstream.Config) { c.URLs = nil },
		"must read https://":  func(c *upstream.Config) { c.URLs = []string{strings.Replace(s.URL, "https", "http", 1)} },
		"without credentials": func(c *upstream.Config) { c.URLs = []string{strings.Replace(s.URL, "//", "//u:"+password+"@", 1)} },
		"needs eauth":         func(c *upstream.Config) { c.Eauth = "" },
		"no PEM certificate":  func(c *upstream.Config) { c.CAFile = "password" },
		"on one line":         func(c *upstream.Config) { c.PasswordFile = "ca.pem" },
		"give seconds":        func(c *upstream.Config) { c.Timeout = -1 },
	} {
		config, dir := configure(t, s)
		change(&config)
		_, err := upstream.New(config, dir, slog.New(slog.DiscardHandler))
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), password)
	}
}

func TestLocalJobIsOwnedBeforeItIsSent(t *testing.T) {
	s := startSalt(t, func(w http.ResponseWriter, _ *http.Request, call object) {
		fmt.Fprintf(w, `{"return": [{"jid": %q, "big": 20260102030405000006, "odd": [NaN, "NaN"]}]}`, call["jid"])
	})
	c := connect(t, s)
	_, err := c.Run(t.Context(), ping(), func(string) error { return errors.New("the disk is full") })
	require.ErrorContains(t, err, "disk")
	require.Zero(t, s.calls.Load())

	var jid string
	result, err := c.Run(t.Context(), ping(), func(given string) error { jid = given; return nil })
	require.NoError(t, err)
	require.Regexp(t, `^\d{20}$`, jid)
	require.Equal(t, object{"jid": jid, "big": json.Number(someJID), "odd": []lowstate.Value{nil, "NaN"}}, result.Value)
}

func TestTokenIsCachedAndRenewed(t *testing.T) {
	s := startSalt(t, replying(pong))
	c := connect(t, s)
	run := func(wantLogins int) {
		t.Helper()
		_, err := c.Run(t.Context(), ping(), ignore)
		require.NoError(t, err)
		require.EqualValues(t, wantLogins, s.logins.Load())
	}
	run(1)
	run(1)
	s.restart()
	run(2)
	s.restart()
	s.lifetime.Store(0)
	run(4) // A token that is due is used for one request only.
	require.EqualValues(t, 4, s.calls.Load())
}

func TestUnreachableServerIsPassedOver(t *testing.T) {
	down, up := startSalt(t, replying(pong)), startSalt(t, replying(pong))
	c := connect(t, down, up)
	down.Close()
	result, err := c.Run(t.Context(), ping(), ignore)
	require.NoError(t, err)
	require.Equal(t, object{"web1": true}, result.Value)
	require.Contains(t, result.Unreachable, down.URL)
	up.Close()
	_, err = c.Run(t.Context(), ping(), ignore)
	require.ErrorContains(t, err, "nothing ran")
	require.Equal(t, errkind.Unavailable, errkind.Of(err))
}

func TestJobThatMayHaveRunIsNeverSentAgain(t *testing.T) {
	other := startSalt(t, replying(pong))
	for name, fail := range map[string]http.HandlerFunc{
		"connection lost":      func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
		"token ends meanwhile": func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusUnauthorized) },
		"master too slow":      func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) },
		"redirect": func(w http.ResponseWriter, r *http.Request) {
			http.Redirect(w, r, other.URL, http.StatusTemporaryRedirect)
		},
		"token in a traceback": func(w http.ResponseWriter, r *http.Request) {
			http.Error(w, r.Header.Get("X-Auth-Token"), http.StatusInternalServerError)
		},
		"endless reply": func(w http.ResponseWriter, _ *http.Request) {
			for chunk, err := make([]byte, 1<<20), error(nil); err == nil; {
				_, err = w.Write(chunk)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := startSalt(t, func(w http.ResponseWriter, r *http.Request, _ object) { fail(w, r) })
			_, err := connect(t, s).Run(t.Context(), ping(), ignore)
			require.ErrorContains(t, err, "/jobs/2")
			require.NotContains(t, err.Error(), *s.token.Load())
			require.EqualValues(t, 1, s.calls.Load())
			require.Zero(t, other.logins.Load()+other.calls.Load())
		})
	}
}

func TestPasswordGoesOnlyToAVerifiedServerAndIntoNoError(t *testing.T) {
	s := startSalt(t, replying(pong))
	config, dir := configure(t, s)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "password"), []byte("outdated-password"), 0o600))
	_, err := open(t, config, dir).Run(t.Context(), ping(), ignore)
	require.ErrorContains(t, err, "service account's password")
	require.NotContains(t, err.Error(), "outdated")

	config.CAFile = ""
	_, err = open(t, config, dir).Run(t.Context(), ping(), ignore)
	require.ErrorContains(t, err, "certificate")
	require.EqualValues(t, 1, s.logins.Load())
}

func TestTimeoutYieldsTheJID(t *testing.T) {
	s := startSalt(t, func(w http.ResponseWriter, r *http.Request, call object) {
		if call["client"] == "runner_async" {
			fmt.Fprintf(w, `{"return": [{"tag": "salt/run/%s"}]}`, someJID)
			return
		}
		<-r.Context().Done()
	})
	config, dir := configure(t, s)
	for _, slow := range []lowstate.Call{ping(), call(lowstate.Runner, "test.sleep")} {
		var jid string
		err := upstream.ErrNothingRan
		// On a slow machine the time can be over before the call is sent.
		for config.Timeout = 0.2; errors.Is(err, upstream.ErrNothingRan) && config.Timeout < patience.Seconds(); config.Timeout *= 2 {
			_, err = open(t, config, dir).Run(t.Context(), slow, func(given string) error { jid = given; return nil })
		}
		require.ErrorIs(t, err, upstream.TimeoutError{JID: jid})
		require.ErrorContains(t, err, "/jobs/"+jid)
	}
}

func TestRunnerOutlivesItsEventStream(t *testing.T) {
	const data = `{"jid": "` + someJID + `", "return": "done"}`
	for name, cached := range map[string]bool{"it ends during the gap": true, "it ends later, with no job cache": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var s *salt
			s = startSalt(t, func(w http.ResponseWriter, r *http.Request, _ object) {
				switch {
				case r.URL.Path == "/":
					s.write("")
					fmt.Fprintf(w, `{"return": [{"tag": "salt/run/%s"}]}`, someJID)
				case cached:
					fmt.Fprintf(w, `{"info": [{}], "return": [{"m_master": %s}]}`, data)
				default:
					s.fire("salt/run/"+someJID+"/ret", data)
				}
			})
			result, err := connect(t, s).Run(t.Context(), call(lowstate.Runner, "test.sleep"), ignore)
			require.NoError(t, err)
			require.Equal(t, "done", result.Value)
		})
	}
}

func TestWhatGoesToOneMasterPassesOverADeadOne(t *testing.T) {
	answer := replying(`{"success": true, "return": [{"tag": "salt/run/` + someJID + `"}]}`)
	dead, second, third := startSalt(t, answer), startSalt(t, answer), startSalt(t, answer)
	dead.masterDead.Store(true)
	runner := call(lowstate.Runner, "state.orchestrate")
	runner.Async = true
	_, err := connect(t, dead, second, third).Run(t.Context(), runner, ignore)
	require.NoError(t, err)
	require.NoError(t, connect(t, dead, second, third).Hook(t.Context(), "deploy", nil, nil))
	require.EqualValues(t, 2, second.calls.Load())

	// A hook that may have arrived goes nowhere else.
	lost := startSalt(t, func(http.ResponseWriter, *http.Request, object) { panic(http.ErrAbortHandler) })
	err = connect(t, lost, third).Hook(t.Context(), "deploy", nil, nil)
	require.Error(t, err)
	require.NotErrorIs(t, err, upstream.ErrNothingRan)
	require.Zero(t, third.calls.Load())
}
