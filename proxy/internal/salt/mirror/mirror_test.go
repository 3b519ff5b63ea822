package mirror

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/fleetpki/fleetpki/proxy/internal/files"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// bench is a mirror with short timers, whose replica and authority the test plays.
type bench struct {
	pb.FrontendServiceClient
	*state.DB
	t          *testing.T
	mirror     *Mirror
	pki, cache string
	// answer is the authority's; by default it holds every key.
	answer func(*pb.OfferedKey) *pb.OfferResult

	// rotated is the master's last rotation, in nanoseconds.
	rotated atomic.Int64

	mu      sync.Mutex
	offered []string
	// requested has the ids of the requests, which are all refused.
	requested []string
}

func newBench(t *testing.T) *bench {
	t.Helper()
	b, dir := &bench{t: t, pki: t.TempDir(), cache: t.TempDir()}, t.TempDir()
	b.answer = func(*pb.OfferedKey) *pb.OfferResult { return &pb.OfferResult{} }
	backend, err := bolt.Open(filepath.Join(dir, "replica.db"))
	require.NoError(t, err)
	b.DB, err = state.Open(t.Context(), backend, time.Now)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, b.Close()) })
	settings, err := saltconfig.MasterAt(b.pki, b.cache)
	require.NoError(t, err)
	settings.ID = "salt_master"
	master, err := FindMaster(settings)
	require.NoError(t, err)
	b.mirror = New(Options{
		Env:    worker.Env{Dir: dir, Name: "fe1", Authority: b, Logger: slog.New(slog.NewTextHandler(t.Output(), nil)), OnChange: func() {}},
		Master: master, Replica: b, Rotated: func() time.Time { return time.Unix(0, b.rotated.Load()) },
	})
	b.mirror.timing.rescan, b.mirror.timing.maxRest = 20*time.Millisecond, 20*time.Millisecond
	return b
}

func (b *bench) AwaitFresh(context.Context) bool { return true }

func (b *bench) Revision() uint64 { return 0 }

func (b *bench) Offer(_ context.Context, request *pb.OfferRequest, _ ...grpc.CallOption) (*pb.OfferResponse, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	reply := &pb.OfferResponse{}
	for _, key := range request.GetKeys() {
		b.offered = append(b.offered, string(key.GetText()))
		reply.Results = append(reply.Results, b.answer(key))
	}
	return reply, nil
}

func (b *bench) RequestKeys(_ context.Context, request *pb.RequestKeysRequest, _ ...grpc.CallOption) (*pb.RequestKeysResponse, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	reply := &pb.RequestKeysResponse{}
	for _, r := range request.GetRequests() {
		b.requested = append(b.requested, r.GetId())
		reply.Results = append(reply.Results, &pb.KeyResult{Refusal: "no rule"})
	}
	return reply, nil
}

func (b *bench) offers() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.offered)
}

func (b *bench) start() { b.startWith(b.mirror.Run) }

func (b *bench) startWith(run func(context.Context) error) {
	ended := make(chan error, 1)
	go func() { ended <- run(b.t.Context()) }()
	b.t.Cleanup(func() { assert.NoError(b.t, <-ended) })
	b.await(b.mirror.Ready)
}

func (b *bench) await(holds func() bool) {
	b.t.Helper()
	require.Eventually(b.t, holds, time.Minute, 5*time.Millisecond)
}

func (b *bench) decide(id, text string, s pb.State) uint64 {
	b.t.Helper()
	key, err := keystore.ParseKey([]byte(text))
	require.NoError(b.t, err)
	minion := &pb.Minion{Id: id, Keys: []*pb.SaltKey{{Identity: key.Identity, Text: text, State: s}}}
	revision, err := b.Change(b.t.Context(), nil, func(tx *state.Tx) error {
		tx.PutMinion(minion)
		return nil
	})
	require.NoError(b.t, err)
	change := &pb.Change{Records: []*pb.Record{{Value: &pb.Record_Minion{Minion: minion}}}}
	b.mirror.Observe(replica.Update{Revision: revision, Changes: []*pb.Change{change}})
	return revision
}

func (b *bench) write(path, text string) {
	assert.NoError(b.t, os.WriteFile(filepath.Join(b.pki, path), []byte(text), 0o644))
}

func (b *bench) holds(path, text string) func() bool {
	return func() bool {
		held, _ := os.ReadFile(filepath.Join(b.pki, path))
		return string(held) == text
	}
}

func (b *bench) lacks(path string) func() bool {
	return func() bool {
		_, err := os.Lstat(filepath.Join(b.pki, path))
		return err != nil
	}
}

func (b *bench) report() *pb.Report {
	report := &pb.Report{}
	b.mirror.Amend(report)
	return report
}

func (b *bench) reports(text string) func() bool {
	return func() bool {
		return slices.ContainsFunc(b.report().GetProblems(), func(p *pb.Problem) bool { return strings.Contains(p.GetText(), text) })
	}
}

func (b *bench) enforces(revision uint64) func() bool {
	return func() bool { return b.report().GetSaltRevision() == revision && len(b.report().GetProblems()) == 0 }
}

func TestRescansMakeUpForMissedEvents(t *testing.T) {
	b, key := newBench(t), fleettest.SaltKey(t, 1)
	deaf := files.Watch(b.mirror.opts.Logger, func(fsnotify.Event) {})
	t.Cleanup(deaf.Close)
	b.startWith(func(ctx context.Context) error { return b.mirror.run(ctx, deaf) })
	b.write("minions_pre/web1", key)
	b.await(b.lacks("minions_pre/web1"))
	assert.Equal(t, []string{key}, b.offers())

	b.await(b.enforces(b.decide("web1", key, pb.State_STATE_ACCEPTED)))
	b.write("minions/web1", fleettest.SaltKey(t, 2))
	b.await(b.holds("minions/web1", key))
	require.NoError(t, os.Rename(filepath.Join(b.pki, "minions"), filepath.Join(t.TempDir(), "minions")))
	b.await(b.holds("minions/web1", key))
}

func TestAKeyThatArrivesDuringAnOfferIsNotLost(t *testing.T) {
	b, first, second := newBench(t), fleettest.SaltKey(t, 1), fleettest.SaltKey(t, 2)
	b.answer = func(key *pb.OfferedKey) *pb.OfferResult {
		if string(key.GetText()) == first {
			b.write("minions_denied/web1", second)
		}
		return &pb.OfferResult{}
	}
	b.start()
	b.write("minions_denied/web1", first)
	b.await(b.lacks("minions_denied/web1"))
	assert.Equal(t, []string{first, second}, b.offers())
}

func TestAKeyWaitsWhileTheAuthorityIsAtItsLimit(t *testing.T) {
	b := newBench(t)
	b.answer = func(*pb.OfferedKey) *pb.OfferResult {
		if len(b.offered) < 3 {
			return &pb.OfferResult{Refusal: "too many wait", Retry: true}
		}
		return &pb.OfferResult{}
	}
	b.start()
	b.write("minions_pre/web1", fleettest.SaltKey(t, 1))
	b.await(b.lacks("minions_pre/web1"))
	assert.Len(t, b.offers(), 3)
}

func TestUnfinishedFilesAreLeftToSalt(t *testing.T) {
	b, staged, key := newBench(t), fleettest.SaltKey(t, 1), fleettest.SaltKey(t, 2)
	b.mirror.timing.writing = time.Hour
	b.start()
	b.write("minions_pre/web1", "")
	b.write("minions_pre/tmpab12cd_4", staged)
	b.write("minions/tmpab12cd_5", staged)
	b.write("minions_pre/web2", key)
	b.await(b.lacks("minions_pre/web2"))
	b.await(b.enforces(b.decide("web2", key, pb.State_STATE_ACCEPTED)))
	assert.Equal(t, []string{key}, b.offers())
	assert.FileExists(t, filepath.Join(b.pki, "minions/tmpab12cd_5"))

	// One that stays is a minion with an odd name.
	past := time.Now().Add(-2 * time.Hour)
	require.NoError(t, os.Chtimes(filepath.Join(b.pki, "minions_pre/tmpab12cd_4"), past, past))
	b.await(b.lacks("minions_pre/tmpab12cd_4"))
	assert.Equal(t, []string{key, staged}, b.offers())
}

func (b *bench) dropfile() string { return filepath.Join(b.cache, ".dfn") }

func (b *bench) dropped() bool { return durable.Exists(b.dropfile()) }

// rotate is the master's answer to a dropfile, with a session key that was made at a time.
func (b *bench) rotate(at time.Time) {
	b.t.Helper()
	b.await(b.dropped)
	require.NoError(b.t, os.Remove(b.dropfile()))
	b.rotated.Store(at.UnixNano())
}

// revoke accepts and revokes a key, and returns both revisions once the files have them.
func (b *bench) revoke(id string) (accepted, revoked uint64) {
	b.t.Helper()
	filed := func(s pb.State) uint64 {
		revision := b.decide(id, fleettest.SaltKey(b.t, 1), s)
		b.await(func() bool { return b.report().GetSaltFilesRevision() == revision })
		return revision
	}
	return filed(pb.State_STATE_ACCEPTED), filed(pb.State_STATE_REJECTED)
}

func TestOnlyARotationThatAnswersTheDropfileCutsAMinionOff(t *testing.T) {
	for name, mislead := range map[string]func(b *bench, before time.Time){
		"the dropfile is removed by hand":          func(b *bench, _ time.Time) { b.rotate(time.Unix(0, 0)) },
		"the rotation is from before the key left": func(b *bench, before time.Time) { b.rotate(before) },
		"another master rotates":                   func(b *bench, _ time.Time) { b.rotated.Store(time.Now().UnixNano()) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBench(t)
			b.mirror.timing.stuck, b.mirror.timing.event = time.Second, 0
			b.start()
			before := time.Now()
			accepted, revoked := b.revoke("web1")
			assert.True(t, b.dropped(), "the files count only with the dropfile")
			mislead(b, before)
			b.await(b.reports(`holds the id "salt_master"`))
			assert.Equal(t, accepted, b.report().GetSaltRevision())

			// The mirror has no patience here, so it may ask again before it sees the event. A master answers each dropfile.
			b.await(func() bool {
				if b.dropped() {
					b.rotate(time.Now())
				}
				return b.enforces(revoked)()
			})
		})
	}
}

func TestAKeyThatLeavesAfterARotationNeedsAnother(t *testing.T) {
	b := newBench(t)
	b.start()
	b.revoke("web1")
	between := time.Now()
	accepted, revoked := b.revoke("web2")
	b.rotate(between)
	b.await(b.enforces(accepted))
	b.await(b.dropped)
	b.rotate(time.Now())
	b.await(b.enforces(revoked))
}

func TestTheCachesOfEveryReleaseAreCleared(t *testing.T) {
	b := newBench(t)
	paths := func(id string) (paths []string) {
		for _, path := range []string{"minions/ID/data.p", "grains/ID.p", "pillar/ID.p", "pillar/ID:prod.p", "mine/ID.p", "sessions/ID", "pillar_cache/ID"} {
			paths = append(paths, filepath.Join(b.cache, strings.Replace(path, "ID", id, 1)))
		}
		return paths
	}
	for _, path := range append(paths("web*"), paths("web1")...) {
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, nil, 0o644))
	}
	b.start()
	b.revoke("web*")
	assert.Empty(t, slices.DeleteFunc(paths("web*"), func(path string) bool { return !durable.Exists(path) }))
	assert.Empty(t, slices.DeleteFunc(paths("web1"), durable.Exists))
}

func TestAKeyThatCannotBeWrittenHoldsTheRevisionBack(t *testing.T) {
	b, key := newBench(t), fleettest.SaltKey(t, 1)
	b.start()
	// A foreign entry is in the way, and there is nowhere to move it.
	b.write("fleetpki-set-aside", "")
	require.NoError(t, os.Mkdir(filepath.Join(b.pki, "minions_rejected/web1"), 0o755))
	b.await(b.reports("not in step"))
	b.decide("web1", key, pb.State_STATE_REJECTED)
	revision := b.decide("web2", key, pb.State_STATE_ACCEPTED)
	b.await(b.holds("minions/web2", key))
	assert.Zero(t, b.report().GetSaltRevision())
	b.mirror.Recheck([]string{"web1", "web2"})
	b.await(func() bool { return b.mirror.Refiled("web2") })
	assert.False(t, b.mirror.Refiled("web1"))

	require.NoError(t, os.Remove(filepath.Join(b.pki, "fleetpki-set-aside")))
	b.await(func() bool { return b.report().GetSaltRevision() == revision })
	assert.True(t, b.holds("minions_rejected/web1", key)())
}

// failingDisk takes writes, and cannot sync them until it is mended.
type failingDisk struct {
	keyDir
	mended atomic.Bool
}

func (d *failingDisk) Sync() error {
	if d.mended.Load() {
		return d.keyDir.Sync()
	}
	return errors.New("the disk failed")
}

func TestNothingIsInForceBeforeItIsOnDisk(t *testing.T) {
	b, key := newBench(t), fleettest.SaltKey(t, 1)
	disk := &failingDisk{keyDir: b.mirror.opts.Master.keys}
	b.mirror.opts.Master.keys = disk
	b.start()
	revision := b.decide("web1", key, pb.State_STATE_ACCEPTED)
	b.await(b.reports("the disk failed"))
	assert.True(t, b.holds("minions/web1", key)())
	assert.Zero(t, b.report().GetSaltRevision())

	disk.mended.Store(true)
	b.await(b.enforces(revision))
}

func TestAFullQueueAsksForASweep(t *testing.T) {
	q := newQueue()
	for i := range maxQueued + 1 {
		q.add(fmt.Sprint(i))
	}
	work := q.take()
	assert.True(t, work.all)
	assert.Len(t, work.ids, maxQueued)
	assert.False(t, q.take().all)
}
