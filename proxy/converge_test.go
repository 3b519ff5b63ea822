package proxy_test

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func startPair(t *testing.T) (a *fleettest.Authority, one, two *frontend) {
	t.Helper()
	a = fleettest.StartAuthority(t)
	return a, startFrontend(t, a, "fe1"), startFrontend(t, a, "fe2")
}

// storedKeys maps the paths that a pki_dir should have to their texts.
func storedKeys(t *testing.T, a *fleettest.Authority) map[string]string {
	t.Helper()
	stream, err := a.Admin.List(t.Context(), &pb.ListRequest{Kind: pb.Kind_KIND_SALT, WithPem: true})
	require.NoError(t, err)
	dirs := map[pb.State]string{pb.State_STATE_ACCEPTED: "minions", pb.State_STATE_REJECTED: "minions_rejected"}
	files := map[string]string{}
	for {
		page, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return files
		}
		require.NoError(t, err)
		for _, entry := range page.GetEntries() {
			if dir, mirrored := dirs[entry.GetState()]; mirrored {
				files[filepath.Join(dir, entry.GetName())] = entry.GetPem()
			}
		}
	}
}

// differences lists the paths at which the four key directories are not as wanted.
func (f *frontend) differences(want map[string]string) []string {
	f.t.Helper()
	paths, err := filepath.Glob(f.pki("minions*/*"))
	require.NoError(f.t, err)
	wrong := maps.Clone(want)
	for _, path := range paths {
		name := filepath.Join(filepath.Base(filepath.Dir(path)), filepath.Base(path))
		if text, wanted := want[name]; wanted && text == readFile(f.t, path) {
			delete(wrong, name)
		} else {
			wrong[name] = ""
		}
	}
	return slices.Sorted(maps.Keys(wrong))
}

// requireInStep holds each pki_dir against a store of that many decided keys, as
// soon as its frontend claims to have enforced them. It returns each one's rotations.
func requireInStep(t *testing.T, a *fleettest.Authority, keys int, frontends ...*frontend) (rotations []int) {
	t.Helper()
	stored := storedKeys(t, a)
	if len(stored) != keys { // require.Len would print every key.
		t.Fatalf("the store has %d decided keys, not %d", len(stored), keys)
	}
	for _, f := range frontends {
		rotations = append(rotations, f.awaitEnforced())
		require.Empty(t, f.differences(stored), "on %s", f.name)
	}
	return rotations
}

func (f *frontend) countFiles(dir string) int {
	f.t.Helper()
	entries, err := os.ReadDir(f.pki(dir))
	require.NoError(f.t, err)
	return len(entries)
}

// knockAll has the minions numbered from first leave their keys, and waits until the authority has them.
func (f *frontend) knockAll(first, count int) []string {
	f.t.Helper()
	ids := make([]string, count)
	for i := range ids {
		ids[i] = fmt.Sprintf("web%05d", first+i)
		writeFile(f.t, f.pki("minions_pre/"+ids[i]), fleettest.SaltKey(f.t, first+i))
	}
	eventually(f.t, "all are offered", func() bool { return f.countFiles("minions_pre") == 0 })
	return ids
}

func TestPKIDirsConvergeAfterFiftyEnrolmentsOfOneMinion(t *testing.T) {
	t.Parallel()
	a, one, two := startPair(t)
	for round := range 50 {
		// Each key comes twice, first to one master and then to the other.
		key := fleettest.SaltKey(t, round/2)
		near := []*frontend{one, two}[round%2]
		// The other frontend may be rounds behind, and is not waited for.
		near.awaitReplica()
		near.enrolMinion("web1", key)
		clean(t, a, "web1")
	}
	requireInStep(t, a, 0, one, two)
	one.enrolMinion("web1", fleettest.SaltKey(t, 50))
	requireInStep(t, a, 1, one, two)
}

func TestPKIDirsConvergeAfterAStopMidway(t *testing.T) {
	t.Parallel()
	a, one, two := startPair(t)
	ids := one.knockAll(0, 600)
	stopOnceBegun := func(dir string) {
		eventually(t, "the first key is in "+dir, func() bool { return two.countFiles(dir) > 0 })
		two.stop()
		t.Logf("stopped with %d keys in %s", two.countFiles(dir), dir)
	}

	accept(t, a, fleettest.Names(ids...))
	stopOnceBegun("minions")
	// Of these, it has written some and not others.
	var cleaned, kept []string
	for pair := range slices.Chunk(ids, 2) {
		cleaned, kept = append(cleaned, pair[0]), append(kept, pair[1])
	}
	clean(t, a, cleaned...)
	two.start()
	requireInStep(t, a, len(kept), one, two)

	revoke(t, a, fleettest.Names(kept...))
	stopOnceBegun("minions_rejected")
	two.start()
	assert.NotContains(t, requireInStep(t, a, len(kept), one, two), 0, "each master must rotate")
}

func TestPKIDirsConvergeAfterMissedFileEvents(t *testing.T) {
	t.Parallel()
	a, one, two := startPair(t)
	accept(t, a, fleettest.Names(one.knockAll(0, 3)...))
	requireInStep(t, a, 3, one, two)

	// A watch on a directory does not tell of a write through a hard link elsewhere.
	link, longAgo := filepath.Join(t.TempDir(), "link"), time.Now().Add(-time.Hour)
	writeFile(t, link, "")
	require.NoError(t, os.Chtimes(link, longAgo, longAgo))
	require.NoError(t, os.Link(link, one.pki("minions_pre/late1")))
	one.awaitLog("id=late1")
	writeFile(t, link, fleettest.SaltKey(t, 3))

	// Nor does anything tell a frontend what happened while it was down.
	two.stop()
	require.NoError(t, os.Remove(two.pki("minions/web00000")))
	writeFile(t, two.pki("minions/web00001"), fleettest.SaltKey(t, 4))
	require.NoError(t, os.Rename(two.pki("minions/web00002"), two.pki("minions_rejected/web00002")))
	writeFile(t, two.pki("minions_pre/late2"), fleettest.SaltKey(t, 5))
	two.start()

	one.awaitGone("minions_pre/late1")
	two.awaitGone("minions_pre/late2")
	accept(t, a, fleettest.Names("late1", "late2"))
	requireInStep(t, a, 5, one, two)
}

func TestPKIDirsConvergeOnTenThousandKeys(t *testing.T) {
	t.Parallel()
	a, one, two := startPair(t)
	const keys = 10_000
	var ids []string
	for first := 0; first < keys; first += rpc.MaxTargets {
		ids = []*frontend{one, two}[first/rpc.MaxTargets%2].knockAll(first, rpc.MaxTargets)
		accept(t, a, fleettest.Names(ids...))
		assert.Zero(t, one.awaitEnforced()+two.awaitEnforced(), "no accepted key has left")
	}
	requireInStep(t, a, keys, one, two)

	revoke(t, a, fleettest.Names(ids[:100]...))
	clean(t, a, ids[100:200]...)
	requireInStep(t, a, keys-100, one, two)
}

func TestTwoHundredRevocationsGiveOneDropfile(t *testing.T) {
	t.Parallel()
	a, one, two := startPair(t)
	ids := one.knockAll(0, 201)
	accept(t, a, fleettest.Names(ids...))
	assert.Equal(t, []int{0, 0}, requireInStep(t, a, len(ids), one, two))

	revoke(t, a, fleettest.Names(ids[:200]...))
	assert.Equal(t, []int{1, 1}, requireInStep(t, a, len(ids), one, two))
	assert.NoFileExists(t, one.dropfile())
	assert.NoFileExists(t, two.dropfile())
}
