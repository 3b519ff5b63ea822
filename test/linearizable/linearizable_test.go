package linearizable_test

import (
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

var (
	rounds = flag.Int("rounds", 3, "how many rounds to run, each on new names")
	seed   = flag.Uint64("seed", 1, "picks each client's calls")
)

const (
	clientCount   = 6
	callsPerRound = 50
	// Few names make for many races, and more than one for shared commits and CRLs.
	namesPerRound = 2
)

// mix favours what moves a host on, so that many get as far as a revocation.
var mix = []verb{submit, submit, submit, sign, sign, sign, revoke, revoke, clean, readStatus, readCertificate, readCRL, readCRL}

func TestOneAuthority(t *testing.T) {
	check(t, fleettest.StartAuthority(t))
}

func TestTwoAuthoritiesOnPostgreSQL(t *testing.T) {
	url := pgtest.Start(t).NewDatabase()
	first := fleettest.StartAuthorityOn(t, url)
	check(t, first, first.StartPeer(url))
}

// record is a call with its place in time.
type record struct {
	call
	name       string
	start, end int64
}

// recorder orders calls by a counter, which unlike a clock has no ties.
type recorder struct {
	ticks   atomic.Int64
	mu      sync.Mutex
	records []record
}

func (r *recorder) do(c client, v verb, name string) {
	start := r.ticks.Add(2)
	result := c.do(v, name)
	end := r.ticks.Add(2)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.records = append(r.records, record{result, name, start, end})
}

func check(t *testing.T, authorities ...*fleettest.Authority) {
	clients := make([]client, clientCount)
	for i := range clients {
		clients[i] = newClient(t, authorities[i%len(authorities)])
	}
	calls, changes := 0, map[verb]int{}
	for round := range *rounds {
		names := make([]string, namesPerRound)
		for i := range names {
			names[i] = fmt.Sprintf("web%d.round%d", i, round)
		}
		records := race(clients, names, round)
		require.False(t, t.Failed(), "a call got no answer")
		for _, name := range names {
			history := historyOf(name, records)
			if result := porcupine.CheckOperationsTimeout(model, history, 5*time.Minute); result != porcupine.Ok {
				t.Fatalf("the history of %s with -seed %d is %s:\n%s", name, *seed, result, describe(history))
			}
		}
		calls += len(records)
		for _, r := range records {
			if r.answer == changed {
				changes[r.verb]++
			}
		}
	}
	t.Logf("%d calls by %d clients; those that changed something: %v", calls, clientCount, changes)
	assert.Len(t, changes, 4, "each kind of change took place")
	authorities[0].Stop()
	verified, err := offline.VerifyStopped(t.Context(), authorities[0].Dir, nil)
	require.NoError(t, err)
	assert.Empty(t, verified.GetFault())
}

// race runs the clients side by side. Each then reads what has come of it.
func race(clients []client, names []string, round int) []record {
	var r recorder
	var wg sync.WaitGroup
	for i, c := range clients {
		random := rand.New(rand.NewPCG(*seed, uint64(round*clientCount+i)))
		wg.Go(func() {
			for range callsPerRound {
				r.do(c, mix[random.IntN(len(mix))], names[random.IntN(len(names))])
			}
		})
	}
	wg.Wait()
	for _, c := range clients {
		r.do(c, readCRL, "")
		for _, name := range names {
			r.do(c, readStatus, name)
		}
	}
	return r.records
}

// historyOf returns the calls on a name, with its share of each CRL that was read.
func historyOf(name string, records []record) []porcupine.Operation {
	issued := map[string]bool{}
	for _, r := range records {
		if r.name == name {
			issued[r.serial] = true
		}
	}
	var history []porcupine.Operation
	for _, r := range records {
		if r.name == name || r.verb == readCRL {
			r.listed = slices.DeleteFunc(slices.Clone(r.listed), func(serial string) bool { return !issued[serial] })
			history = append(history, r.operations(r.start, r.end)...)
		}
	}
	return history
}

func describe(history []porcupine.Operation) string {
	slices.SortFunc(history, func(a, b porcupine.Operation) int { return cmp.Compare(a.Call, b.Call) })
	var text strings.Builder
	for _, op := range history {
		fmt.Fprintf(&text, "%d-%d %+.16v\n", op.Call, op.Return, op.Input)
	}
	return text.String()
}
