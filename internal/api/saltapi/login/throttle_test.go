package login

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

func TestGuessingOneNameStopsThatSourceForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := withFile(t)
		for i := range pairLimit {
			require.Equal(t, errRefused, f.try("ALICE", "wrong", fmt.Sprintf("2001:db8::%d", i)))
		}
		require.Equal(t, errThrottled, f.try("alice", password, "2001:db8::ff"))
		require.NoError(t, f.try("bob", password, "2001:db8::ff"))
		require.NoError(t, f.try("alice", password, "2001:db8:1::ff"))
		time.Sleep(failureWindow)
		require.NoError(t, f.try("alice", password, "2001:db8::ff"))
	})
}

func TestAGoodAccountBuysNoGuesses(t *testing.T) {
	f := withFile(t)
	for i := range sourceLimit {
		require.NoError(t, f.try("bob", password, home))
		require.Equal(t, errRefused, f.try(fmt.Sprint("user", i), "wrong", home))
	}
	require.Equal(t, errThrottled, f.try("alice", password, "::ffff:192.0.2.1"))
}

func TestOtherSourcesCannotLockAUserOut(t *testing.T) {
	f := withFile(t)
	for i := range nameLimit {
		require.Equal(t, errRefused, f.try("alice", "wrong", fmt.Sprint("198.51.100.", i)))
	}
	require.Equal(t, errThrottled, f.try("alice", "wrong", "198.51.100.1"))
	require.NoError(t, f.try("alice", password, home))
}

func TestTypingIsForgiven(t *testing.T) {
	f := withFile(t)
	for range pairLimit + 1 {
		require.Equal(t, errRefused, f.try("alice", "wrong", home))
		require.NoError(t, f.try("alice", password, home))
	}
}

func TestTalliesAreBounded(t *testing.T) {
	counts := newThrottle()
	for i := range maxTallies/2 + 1 {
		counts.failed(attempt{name: fmt.Sprint(i)})
	}
	require.Equal(t, maxTallies, counts.tallies.Len())
}

// slowRefusal stands for a backend that is at work until release is closed.
type slowRefusal struct {
	checks  atomic.Int32
	release chan struct{}
}

func (s *slowRefusal) check(context.Context, attempt) (*pb.Login, error) {
	s.checks.Add(1)
	<-s.release
	return nil, errRefused
}

func TestGuessesSentAtOnceWaitForASlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, slow := withFile(t), &slowRefusal{release: make(chan struct{})}
		f.byName["file"] = backend{slow, semaphore.NewWeighted(1)}
		var logins sync.WaitGroup
		for range 5 * pairLimit {
			logins.Go(func() { _ = f.try("alice", "wrong", home) })
		}
		synctest.Wait()
		require.EqualValues(t, 1, slow.checks.Load())
		close(slow.release)
		logins.Wait()
		require.EqualValues(t, pairLimit, slow.checks.Load())
	})
}

// halfDown accepts the right password, and reports an outage for any other.
type halfDown struct{}

func (halfDown) check(_ context.Context, a attempt) (*pb.Login, error) {
	if a.password != password {
		return nil, errUnavailable
	}
	return &pb.Login{Name: a.name}, nil
}

func TestAnOutageGivesNoEndlessGuesses(t *testing.T) {
	f := withFile(t)
	f.byName["file"] = backend{halfDown{}, semaphore.NewWeighted(1)}
	for range 2 * sourceLimit {
		require.Equal(t, errUnavailable, f.try("bob", "the same", home))
	}
	require.NoError(t, f.try("alice", password, home))
	for i := range sourceLimit + 1 {
		require.Equal(t, errUnavailable, f.try("alice", fmt.Sprint("guess", i), home))
	}
	require.Equal(t, errThrottled, f.try("alice", password, home))
}
