package saltkey_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/salt/saltkey"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const (
	accepted = pb.State_STATE_ACCEPTED
	pending  = pb.State_STATE_PENDING
	rejected = pb.State_STATE_REJECTED
	denied   = pb.State_STATE_DENIED
)

// minion has the key number n in states[n].
func minion(t *testing.T, id string, states ...pb.State) *pb.Minion {
	t.Helper()
	m := &pb.Minion{Id: id}
	for n, state := range states {
		m.Keys = append(m.Keys, &pb.SaltKey{Text: fleettest.SaltKey(t, n), State: state})
	}
	return m
}

func holding(t *testing.T, minions ...*pb.Minion) saltkey.Authority {
	t.Helper()
	admin := fleettest.StartAuthority(t).Admin
	for batch := range slices.Chunk(minions, 500) {
		_, err := admin.ImportMinions(t.Context(), &pb.ImportMinionsRequest{Minions: batch})
		require.NoError(t, err)
	}
	return saltkey.Remote(admin)
}

func statesOf(t *testing.T, a saltkey.Authority) (states []pb.State) {
	t.Helper()
	byText := map[string]pb.State{}
	require.NoError(t, a.List(t.Context(), &pb.ListRequest{WithPem: true}, func(entries []*pb.Entry) error {
		for _, entry := range entries {
			byText[entry.GetPem()] = entry.GetState()
		}
		return nil
	}))
	for n := range len(byText) {
		states = append(states, byText[fleettest.SaltKey(t, n)])
	}
	return states
}

func plan(t *testing.T, a saltkey.Authority, verb saltkey.Verb, s saltkey.Selector, include saltkey.Include) *saltkey.Change {
	t.Helper()
	change, err := saltkey.Plan(t.Context(), a, verb, s, include)
	require.NoError(t, err)
	return change
}

func TestChanges(t *testing.T) {
	type states = []pb.State
	all := saltkey.Include{Accepted: true, Rejected: true, Denied: true}
	tests := []struct {
		name          string
		verb          saltkey.Verb
		include       saltkey.Include
		before, after states
		refused       bool
	}{
		{"new host", saltkey.Accept, saltkey.Include{}, states{pending}, states{accepted}, false},
		{"rejected stays out", saltkey.Accept, saltkey.Include{}, states{rejected}, states{rejected}, false},
		{"rejected let back in", saltkey.Accept, all, states{rejected}, states{accepted}, false},
		{"rebuilt host", saltkey.Accept, all, states{accepted, denied}, states{rejected, accepted}, false},
		{"contested id", saltkey.Accept, saltkey.Include{}, states{pending, denied}, states{pending, denied}, true},
		{"two newcomers", saltkey.Accept, all, states{accepted, denied, denied}, states{accepted, denied, denied}, true},
		{"revoked, then rebuilt", saltkey.Accept, saltkey.Include{Rejected: true}, states{rejected, denied}, states{rejected, denied}, true},
		{"accepted is spared", saltkey.Reject, saltkey.Include{Denied: true}, states{accepted, denied}, states{accepted, rejected}, false},
		{"accepted is revoked", saltkey.Reject, all, states{accepted, denied}, states{rejected, rejected}, false},
		{"deleted from every state", saltkey.Delete, saltkey.Include{}, states{accepted, denied}, nil, false},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			a := holding(t, minion(t, "web1", tt.before...))
			change := plan(t, a, tt.verb, saltkey.Match("web1"), tt.include)
			done, err := change.Apply(t.Context())
			if tt.refused {
				require.ErrorContains(t, err, "web1 has rival keys")
				assert.Empty(t, done)
			} else {
				require.NoError(t, err)
				assert.Equal(t, change.Keys, done)
			}
			assert.Equal(t, tt.after, statesOf(t, a))
		})
	}
}

func TestReplacedKeyNeverComesBackAndIsDeletedWithItsID(t *testing.T) {
	a, web1 := holding(t, minion(t, "web1", accepted, denied)), saltkey.Match("web1")
	_, err := plan(t, a, saltkey.Accept, web1, saltkey.Include{Denied: true}).Apply(t.Context())
	require.NoError(t, err)
	assert.Empty(t, plan(t, a, saltkey.Accept, web1, saltkey.Include{Rejected: true}).Keys)
	listing, err := saltkey.List(t.Context(), a, saltkey.DirsNamed("rejected"))
	require.NoError(t, err)
	assert.Equal(t, saltkey.Listing{{Dir: saltkey.Rejected}}, listing)

	_, err = plan(t, a, saltkey.Delete, web1, saltkey.Include{}).Apply(t.Context())
	require.NoError(t, err)
	assert.Empty(t, statesOf(t, a))
}

func TestKeyRejectedDuringThePromptStaysRejected(t *testing.T) {
	a := holding(t, minion(t, "web1", pending))
	change := plan(t, a, saltkey.Accept, saltkey.Match("*"), saltkey.Include{})
	_, err := a.Reject(t.Context(), fleettest.Names("web1"))
	require.NoError(t, err)
	_, err = change.Apply(t.Context())
	require.ErrorContains(t, err, "changed after they were listed")
	assert.Equal(t, []pb.State{rejected}, statesOf(t, a))
}

func TestExactlyTakesNoPatternAndOneDirectory(t *testing.T) {
	a := holding(t, minion(t, "web*", accepted, denied), minion(t, "web1", accepted, denied))
	done, err := plan(t, a, saltkey.Delete, saltkey.Exactly(map[saltkey.Dir][]string{saltkey.Denied: {"web*"}}), saltkey.Include{}).Apply(t.Context())
	require.NoError(t, err)
	assert.Equal(t, saltkey.Listing{{Dir: saltkey.Denied, Keys: []saltkey.Key{{Name: "web*"}}}}, done)
	left, err := saltkey.List(t.Context(), a, []saltkey.Dir{saltkey.Accepted, saltkey.Denied})
	require.NoError(t, err)
	assert.Equal(t, []saltkey.Key{{Name: "web*"}, {Name: "web1"}}, left[0].Keys)
	assert.Equal(t, []saltkey.Key{{Name: "web1"}}, left[1].Keys)
}

func TestMoreKeysThanOneCallTakes(t *testing.T) {
	var minions []*pb.Minion
	for n := range 1001 {
		minions = append(minions, minion(t, fmt.Sprint("web", n), pending))
	}
	done, err := plan(t, holding(t, minions...), saltkey.Accept, saltkey.Match("*"), saltkey.Include{}).Apply(t.Context())
	require.NoError(t, err)
	assert.Len(t, done[0].Keys, len(minions))
}

func TestAnotherHashType(t *testing.T) {
	hash, err := saltkey.ParseHash("MD5")
	require.NoError(t, err)
	// The MD5 of "abc" and a newline.
	assert.Equal(t, "0b:ee:89:b0:7a:24:8e:27:c8:3f:c3:d5:95:12:13:c1", hash.Fingerprint("first\r\nabc\r\n\r\nlast\r\n"))
}

type brokenDisk struct{ saltkey.Authority }

func (brokenDisk) Accept(context.Context, *pb.Selection) (*pb.Decision, error) {
	return nil, errors.New("write /var/lib/fleetpki: input/output error")
}

// The salt-api shows a Conflict to its caller, and keeps an Internal error for the log.
func TestAFaultOfTheStoreIsNoConflict(t *testing.T) {
	a := brokenDisk{holding(t, minion(t, "rivals", pending, denied), minion(t, "web1", pending))}
	for pattern, want := range map[string]errkind.Kind{"rivals": errkind.Conflict, "web1": errkind.Internal, "*": errkind.Internal} {
		_, err := plan(t, a, saltkey.Accept, saltkey.Match(pattern), saltkey.Include{}).Apply(t.Context())
		require.Error(t, err)
		assert.Equal(t, want, errkind.Of(err), pattern)
	}
}
