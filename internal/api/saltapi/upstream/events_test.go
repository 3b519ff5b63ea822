package upstream_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

func tagAndData(tag string, data object) string { return fmt.Sprint(tag, " ", data) }

func TestEventsResumeAfterARestart(t *testing.T) {
	s := startSalt(t, nil)
	next := watch(t, connect(t, s), tagAndData)
	s.awaitBuses(t, 1)
	s.write("data: {broken\n\n")
	s.fire("before", fmt.Sprintf(`{"n": %s, "arg": "token is %s"}`, someJID, *s.token.Load()))
	require.Equal(t, "before map[arg:token is REDACTED n:"+someJID+"]", next())
	s.restart()
	s.awaitBuses(t, 2)
	s.fire("after", `{}`)
	require.Equal(t, "after map[]", next())
}

func TestTwoURLsOfOneMasterYieldEachEventOnce(t *testing.T) {
	a, b := startSalt(t, nil), startSalt(t, nil)
	next := watch(t, connect(t, a, b), func(tag string, _ object) string { return tag })
	a.awaitBuses(t, 1)
	b.awaitBuses(t, 1)
	a.fire("both", `{"_stamp": "1"}`)
	require.Equal(t, "both", next())
	b.fire("both", `{"_stamp": "1"}`)
	b.fire("one", `{"_stamp": "1"}`)
	require.Equal(t, "one", next())
}

func TestRunnerEventsWaitForTheirOwner(t *testing.T) {
	fired, answer := make(chan struct{}), make(chan struct{})
	s := startSalt(t, func(w http.ResponseWriter, _ *http.Request, _ object) {
		close(fired)
		<-answer
		fmt.Fprintf(w, `{"return": [{"tag": "salt/run/%s"}]}`, someJID)
	})
	c := connect(t, s)
	var owned atomic.Bool
	next := watch(t, c, func(tag string, _ object) string { return fmt.Sprint(tag, " ", owned.Load()) })
	s.awaitBuses(t, 1)
	runner := call(lowstate.Runner, "test.arg")
	runner.Async = true
	go func() { _, _ = c.Run(t.Context(), runner, func(string) error { owned.Store(true); return nil }) }()
	<-fired
	s.fire("earlier", `{}`)
	s.fire("salt/run/"+someJID+"/new", `{}`)
	first := next()
	close(answer)
	require.Equal(t, "earlier false", first)
	require.Equal(t, "salt/run/"+someJID+"/new true", next())
}

func TestHookIsForwardedAndNotEchoed(t *testing.T) {
	var s *salt
	s = startSalt(t, func(w http.ResponseWriter, r *http.Request, call object) {
		echo, _ := json.Marshal(object{"headers": object{"X-Fleetpki-Sender": r.Header.Get("X-Fleetpki-Sender")}})
		s.fire("salt/netapi"+r.URL.Path, string(echo))
		s.fire("received", fmt.Sprintf(`{"as": "%s %s %s%s"}`, r.URL.Path, call["body"], r.Header.Get("X-Build"), r.Header.Get("X_auth_token")))
		fmt.Fprint(w, `{"success": true}`)
	})
	c := connect(t, s)
	next := watch(t, c, tagAndData)
	s.awaitBuses(t, 1)
	header := http.Header{"X-Build": {"7"}, "X-Fleetpki-Sender": {"mine"}, "X_auth_token": {"mine"}}
	require.NoError(t, c.Hook(t.Context(), "ci/build/", header, []byte("text")))
	require.Equal(t, "received map[as:/hook/ci/build text 7]", next())
	s.fire("salt/netapi/hook/direct", `{}`)
	require.Equal(t, "salt/netapi/hook/direct map[]", next())

	for _, path := range []string{"..", "a/../../run", "%2e%2e/run", "a//b", "a?x=1", "a#b", `a\b`, "a\nb", "__class__", "--class--"} {
		require.Equal(t, errkind.Invalid, errkind.Of(c.Hook(t.Context(), path, nil, nil)), path)
	}
	require.EqualValues(t, 1, s.calls.Load())
}
