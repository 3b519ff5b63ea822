package upstream_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"path"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
)

// startPublisher starts a master with one minion, which announces a job and that minion's return on its
// bus, and then waits for the other minion until it is released.
func startPublisher(t *testing.T, minion string, release <-chan struct{}) *salt {
	var s *salt
	s = startSalt(t, func(w http.ResponseWriter, r *http.Request, call object) {
		s.fire(fmt.Sprint("salt/job/", call["jid"], "/new"), fmt.Sprintf(`{"minions": ["a", "b"], "_stamp": %q}`, minion))
		s.fire(fmt.Sprint("salt/job/", call["jid"], "/ret/", minion), fmt.Sprintf(`{"id": %q, "return": false, "retcode": 1, "_stamp": "1"}`, minion))
		select {
		case <-release:
			fmt.Fprint(w, `{"return": [{"a": false, "b": false, "below": {"ret": true}}]}`)
		case <-r.Context().Done():
		}
	})
	return s
}

func TestCallEndsOnceTheBusesHaveEveryReturn(t *testing.T) {
	t.Parallel()
	release := make(chan struct{})
	a, b := startPublisher(t, "a", release), startPublisher(t, "b", release)
	c := connect(t, a, b)
	next := watch(t, c, func(tag string, _ object) string { return path.Base(tag) })
	a.awaitBuses(t, 1)
	b.awaitBuses(t, 1)
	full := ping()
	full.FullReturn = true
	result, err := c.Run(t.Context(), full, ignore)
	require.NoError(t, err)
	returned := object{"ret": false, "retcode": json.Number("1")}
	require.Equal(t, object{"a": returned, "b": returned}, result.Value)
	require.Empty(t, result.Missing)
	require.ElementsMatch(t, []string{"new", "a", "b"}, []string{next(), next(), next()}, "a job is announced once")

	// Only a master with syndics knows when their minions have answered.
	b.syndics.Store(true)
	done := make(chan upstream.Result)
	go func() {
		result, _ := c.Run(t.Context(), ping(), ignore)
		done <- result
	}()
	require.ElementsMatch(t, []string{"new", "a", "b"}, []string{next(), next(), next()})
	close(release)
	require.Equal(t, object{"a": false, "b": false, "below": true}, (<-done).Value)
}

func TestCallDoesNotWaitForAMasterThatHasDied(t *testing.T) {
	t.Parallel()
	for _, waiting := range []lowstate.Call{ping(), call(lowstate.Runner, "test.sleep")} {
		var s *salt
		s = startSalt(t, func(w http.ResponseWriter, r *http.Request, call object) {
			if s.masterDead.Store(true); call["client"] == "runner_async" {
				fmt.Fprintf(w, `{"return": [{"tag": "salt/run/%s"}]}`, someJID)
				return
			}
			<-r.Context().Done()
		})
		s.syndics.Store(true)
		c := connect(t, s)
		ctx, stop := context.WithCancel(t.Context())
		var probes sync.WaitGroup
		probes.Go(func() { c.Watch(ctx, 20*time.Millisecond) })
		_, err := c.Run(ctx, waiting, ignore)
		stop()
		probes.Wait()
		require.ErrorContains(t, err, "stopped answering")
		require.ErrorContains(t, err, "/jobs/2")
	}
}
