package upstream_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// startCache starts a master whose runners all return one value.
func startCache(t *testing.T, value string) *salt {
	var s *salt
	s = startSalt(t, func(w http.ResponseWriter, _ *http.Request, _ object) {
		s.fire("salt/run/20260102030405999999/ret", `{"return": "another runner's"}`)
		s.fire("salt/run/"+someJID+"/ret", `{"return": `+value+`}`)
		fmt.Fprintf(w, `{"return": [{"tag": "salt/run/%s"}]}`, someJID)
	})
	return s
}

func TestJobCachesAreMerged(t *testing.T) {
	t.Parallel()
	const record = `{"Function": "test.arg", "Arguments": [1, 1], "StartTime": "now", "Minions": ["a"], "Result": {"a": {"return": [2, 2]}}}`
	for _, tt := range []struct{ function, a, b, want string }{
		{"jobs.lookup_jid", `{"a": false}`, `{"b": 1}`, `{"a": false, "b": 1}`},
		{
			"jobs.lookup_jid", `{"a": "Minion did not return", "c": "Minion did not return"}`, `{"outputter": "highstate", "data": {"a": {}}}`,
			`{"outputter": "highstate", "data": {"a": {}, "c": "Minion did not return"}}`,
		},
		{"jobs.exit_success", `{"a": true, "b": false, "c": false}`, `{"a": false, "b": true, "c": false}`, `{"a": true, "b": true, "c": false}`},
		{"jobs.list_job", record, record, record},
		{"jobs.print_job", `{"1": {"Error": "no job", "StartTime": "now", "Result": {}}}`, `{"1": ` + record + `}`, `{"1": ` + record + `}`},
		{"jobs.active", `{"1": {"Running": [{"a": 7}], "Returned": []}}`, `{"1": {"Running": [{"a": 7}], "Returned": ["b"]}, "2": {}}`, `{"1": {"Running": [{"a": 7}], "Returned": ["b"]}, "2": {}}`},
		{"jobs.list_jobs", `"Passed invalid arguments"`, `"Passed invalid arguments"`, `"Passed invalid arguments"`},
	} {
		a, b := startCache(t, tt.a), startCache(t, tt.b)
		for _, c := range []*upstream.Client{connect(t, a, b), connect(t, b, a)} {
			result, err := c.Run(t.Context(), call(lowstate.Runner, tt.function, "1"), ignore)
			require.NoError(t, err)
			got, err := json.Marshal(result.Value)
			require.NoError(t, err)
			assert.JSONEq(t, tt.want, string(got), tt.function)
		}
	}
}

func TestJobIsUnknownOnlyIfEveryMasterSaysSo(t *testing.T) {
	t.Parallel()
	unknown := replying(`{"info": [{"Error": "no job", "StartTime": ""}], "return": [{}]}`)
	a, b := startSalt(t, unknown), startSalt(t, unknown)
	c := connect(t, a, b)
	_, err := c.Job(t.Context(), "nosuch")
	require.NoError(t, err)
	_, err = c.Job(t.Context(), "../keys")
	require.Equal(t, errkind.Invalid, errkind.Of(err))
	b.Close()
	_, err = c.Job(t.Context(), someJID)
	require.Equal(t, errkind.Unavailable, errkind.Of(err))
}
