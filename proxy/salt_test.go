package proxy_test

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func (f *frontend) awaitDropfile() {
	f.t.Helper()
	eventually(f.t, "there is a dropfile", func() bool { return exists(f.dropfile()) })
}

func TestARevocationIsInForceOnceTheDropfileIsConsumed(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	cache := func(id string) string { return filepath.Join(f.config.SaltCacheDir, "minions", id, "data.p") }
	for i, id := range []string{"web1", "web2", "db1"} {
		f.enrolMinion(id, fleettest.SaltKey(t, i))
		writeFile(t, cache(id), "grains")
	}
	f.knock("waiting1", fleettest.SaltKey(t, 9))
	clean(t, a, "waiting1")
	assert.Zero(t, f.awaitEnforced(), "no accepted key has left")

	revision := revoke(t, a, fleettest.Names("web1", "web2"))
	f.awaitDropfile()
	assert.Equal(t, "fe1_master", readFile(t, f.dropfile()))
	if info, err := os.Stat(f.dropfile()); assert.NoError(t, err) && runtime.GOOS != "windows" {
		assert.Equal(t, os.FileMode(0o400), info.Mode())
	}
	for _, id := range []string{"web1", "web2"} {
		assert.NoFileExists(t, f.pki("minions/"+id))
		assert.NoFileExists(t, cache(id))
	}
	assert.FileExists(t, cache("db1"))
	f.awaitReplica()
	report, _ := f.report()
	assert.Less(t, report.GetSaltRevision(), revision)
	assert.Equal(t, 1, f.awaitEnforced())

	f.stop()
	f.start()
	assert.NoFileExists(t, f.dropfile(), "the rotation has happened")
}

func TestAnInvalidDropfileIsReplaced(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	f.enrolMinion("web1", fleettest.SaltKey(t, 1))
	writeFile(t, f.dropfile(), "invalid")

	revoke(t, a, fleettest.Names("web1"))
	eventually(t, "the dropfile is valid", func() bool { return readFile(t, f.dropfile()) == "fe1_master" })
	assert.Equal(t, 1, f.awaitEnforced())
}

func TestARotationIsStillPendingAfterARestart(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	f.enrolMinion("web1", fleettest.SaltKey(t, 1))
	revoke(t, a, fleettest.Names("web1"))
	f.awaitDropfile()
	f.stop()
	// This leaves what a kill just before the dropfile would.
	require.NoError(t, os.Remove(f.dropfile()))

	f.start()
	assert.FileExists(t, f.dropfile())
}

func TestReplacingAKeyRotatesAndRespellingDoesNot(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	key, rebuilt := fleettest.SaltKey(t, 1), fleettest.SaltKey(t, 2)
	crlf := strings.ReplaceAll(key, "\n", "\r\n")
	f.knock("web1", crlf)
	accept(t, a, fleettest.Names("web1"))
	f.awaitKey("minions/web1", string(keystore.FileText(crlf)))

	writeFile(t, f.pki("minions_denied/web1"), key)
	f.awaitKey("minions/web1", key)
	f.awaitGone("minions_denied/web1")
	assert.Zero(t, f.awaitEnforced())

	writeFile(t, f.pki("minions_denied/web1"), rebuilt)
	f.awaitGone("minions_denied/web1")
	assert.ElementsMatch(t, []pb.State{pb.State_STATE_ACCEPTED, pb.State_STATE_DENIED}, states(t, a, "web1"))
	accept(t, a, &pb.Selection{Targets: []*pb.Target{{Name: "web1", Fingerprint: keystore.Fingerprint(rebuilt)}}})
	f.awaitKey("minions/web1", rebuilt)
	assert.Equal(t, 1, f.awaitEnforced())
	assert.NoFileExists(t, f.pki("minions_rejected/web1"), "it would lock out the new key too")
	assert.Empty(t, f.setAside("web1"))
}

func TestWithoutACacheDirNoRevocationIsInForce(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := newFrontend(t, a, "fe1")
	cacheDir := f.config.SaltCacheDir
	f.config.SaltCacheDir = ""
	f.start()
	assert.Equal(t, 1, f.log.count("is not cut off"))
	f.awaitProblem("pass --salt-cache-dir")

	f.enrolMinion("web1", fleettest.SaltKey(t, 1))
	revision := revoke(t, a, fleettest.Names("web1"))
	f.awaitGone("minions/web1")
	f.awaitReplica()
	report, _ := f.report()
	assert.Less(t, report.GetSaltRevision(), revision)

	f.stop()
	f.config.SaltCacheDir = cacheDir
	f.start()
	assert.Equal(t, 1, f.awaitEnforced())
}

func TestAKnownKeyIsNotOfferedAgain(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	one, two, key := startFrontend(t, a, "fe1"), startFrontend(t, a, "fe2"), fleettest.SaltKey(t, 1)
	one.knock("web1", key)
	two.awaitReplica()
	two.knock("web1", key)
	assert.ElementsMatch(t, []string{"fe1", "fe2"}, show(t, a, "web1").GetEntries()[0].GetSeenBy())

	one.awaitReplica()
	a.Stop()
	one.knock("web1", key)
}

func TestBadEntriesBlockNothing(t *testing.T) {
	t.Parallel()
	if runtime.GOOS == "windows" {
		t.Skip("the bad names cannot exist on Windows")
	}
	a := fleettest.StartAuthority(t)
	f := newFrontend(t, a, "fe1")
	bad := map[string]string{
		"garbage":    "no key",
		"empty":      "",
		"huge":       strings.Repeat("x", 1<<20),
		`back\slash`: fleettest.SaltKey(t, 1),
		"dir/inside": "",
	}
	for name, text := range bad {
		writeFile(t, f.pki("minions_pre/"+name), text)
	}
	writeFile(t, f.pki("minions/.key_cache"), "Salt's own")
	f.start()
	f.enrolMinion("web1", fleettest.SaltKey(t, 2))
	refusals := func() int { return f.log.count("the authority refused a Salt key") }
	eventually(t, "each is logged", func() bool { return refusals() == len(bad) })
	require.Len(t, show(t, a, "garbage").GetHistory(), 1)
	assert.Contains(t, show(t, a, "garbage").GetHistory()[0].GetEvent().GetDetail(), "invalid minion key")
	assert.Contains(t, show(t, a, "huge").GetHistory()[0].GetEvent().GetDetail(), "longer than")

	writeFile(t, f.pki("minions_pre/garbage"), "no key")
	writeFile(t, f.pki("minions_pre/later"), "no key")
	f.awaitLog("id=later")
	assert.Equal(t, len(bad)+1, refusals())
	assert.FileExists(t, f.pki("minions/.key_cache"))

	// Once the minion is mended, its old file must not hide the accepted one.
	mended := fleettest.SaltKey(t, 3)
	writeFile(t, f.pki("minions_denied/garbage"), mended)
	f.awaitGone("minions_denied/garbage")
	accept(t, a, fleettest.Names("garbage"))
	f.awaitKey("minions/garbage", mended)
	f.awaitGone("minions_pre/garbage")
	assert.Equal(t, []string{"no key"}, f.setAside("garbage"))
}

func TestAPKIDirWithUnknownKeysIsRefusedAtFirst(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f, key := newFrontend(t, a, "fe1"), fleettest.SaltKey(t, 1)
	writeFile(t, f.pki("minions/web1"), key)
	writeFile(t, f.pki("minions_pre/new1"), fleettest.SaltKey(t, 2))
	for range 2 {
		require.ErrorContains(t, f.try(), "`fleetpki import salt "+f.config.SaltPKIDir+"`")
	}
	entries, err := os.ReadDir(f.config.SaltPKIDir)
	require.NoError(t, err)
	assert.Len(t, entries, 2)
	assert.FileExists(t, f.pki("minions_pre/new1"))

	startFrontend(t, a, "fe2").enrolMinion("web1", key)
	f.start()
	assert.Equal(t, key, readFile(t, f.pki("minions/web1")))
	assert.Empty(t, f.setAside("web1"))
	assert.Zero(t, f.awaitEnforced())
}

func TestLocalChangesAreUndone(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f, key, rogue := startFrontend(t, a, "fe1"), fleettest.SaltKey(t, 1), fleettest.SaltKey(t, 2)
	f.enrolMinion("web1", key)
	f.awaitEnforced()

	require.NoError(t, os.Remove(f.pki("minions/web1")))
	f.awaitKey("minions/web1", key)
	f.awaitProblem(`"web1" was removed locally`)

	require.NoError(t, os.Rename(f.pki("minions/web1"), f.pki("minions_rejected/web1")))
	f.awaitProblem(`"web1" was written locally as rejected`)
	f.awaitKey("minions/web1", key)
	assert.NoFileExists(t, f.pki("minions_rejected/web1"))
	assert.NoFileExists(t, f.dropfile())

	// As auto_accept would, each time that the minion signs in.
	for range 3 {
		writeFile(t, f.pki("minions/rogue1"), rogue)
		f.awaitGone("minions/rogue1")
	}
	f.awaitProblem(`"rogue1" was accepted locally`)
	f.awaitDropfile()
	assert.Equal(t, []string{rogue}, f.setAside("rogue1"))
	eventually(t, "the key is a request", func() bool { return len(states(t, a, "rogue1")) > 0 })
	assert.Equal(t, []pb.State{pb.State_STATE_PENDING}, states(t, a, "rogue1"))
}

func TestAKeyAcceptedLocallyInAnOutageIsOfferedAfterIt(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	f.stop()
	a.Stop()
	writeFile(t, f.pki("minions/rogue1"), fleettest.SaltKey(t, 1))
	f.start()
	assert.NoFileExists(t, f.pki("minions/rogue1"))
	f.stop()

	a.Start()
	f.start()
	eventually(t, "the key is a request", func() bool { return len(states(t, a, "rogue1")) > 0 })
}

func TestADamagedLedgerCostsOneRotation(t *testing.T) {
	t.Parallel()
	f := startFrontend(t, fleettest.StartAuthority(t), "fe1")
	f.enrolMinion("web1", fleettest.SaltKey(t, 1))
	f.stop()
	writeFile(t, filepath.Join(f.config.Dir, "salt-mirror.db"), strings.Repeat("?", 1<<16))

	f.start()
	assert.FileExists(t, f.pki("minions/web1"))
	assert.FileExists(t, f.dropfile())
}

func TestOneMinionEnrolsAgainAndAgain(t *testing.T) {
	fleettest.Slow(t)
	t.Parallel()
	a := fleettest.StartAuthority(t)
	one, two := startFrontend(t, a, "fe1"), startFrontend(t, a, "fe2")
	const rounds = 50
	for i := range rounds {
		one.enrolMinion("web1", fleettest.SaltKey(t, i/2))
		clean(t, a, "web1")
		one.awaitGone("minions/web1")
		if i%10 == 0 {
			two.stop()
			two.start()
		}
	}
	last := fleettest.SaltKey(t, rounds)
	one.enrolMinion("web1", last)
	for _, f := range []*frontend{one, two} {
		f.awaitEnforced()
		files, err := filepath.Glob(f.pki("minions*/*"))
		require.NoError(t, err)
		assert.Equal(t, []string{f.pki("minions/web1")}, files)
		assert.Equal(t, last, readFile(t, f.pki("minions/web1")))
		assert.Empty(t, f.setAside("web1"))
		assert.Zero(t, f.log.count("drift"))
	}
}

func TestMoreKeysThanOneBatch(t *testing.T) {
	fleettest.Slow(t)
	t.Parallel()
	a := fleettest.StartAuthority(t)
	one := newFrontend(t, a, "fe1")
	ids := make([]string, 520)
	for i := range ids {
		ids[i] = fmt.Sprintf("web%d", i)
		writeFile(t, one.pki("minions_pre/"+ids[i]), fleettest.SaltKey(t, i))
	}
	count := func(f *frontend, dir string) int {
		entries, err := os.ReadDir(f.pki(dir))
		require.NoError(t, err)
		return len(entries)
	}
	one.start()
	eventually(t, "all are offered", func() bool { return count(one, "minions_pre") == 0 })
	one.stop()
	accept(t, a, fleettest.Names(ids...))

	two := startFrontend(t, a, "fe2")
	assert.Equal(t, len(ids), count(two, "minions"))
	clean(t, a, ids...)
	assert.Equal(t, 1, two.awaitEnforced())
	assert.Zero(t, count(two, "minions"))
}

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
	fleettest.Slow(t)
	t.Parallel()
	a, one, two := startPair(t)
	for round := range 50 {
		// Each key comes twice, first to one master and then to the other.
		key := fleettest.SaltKey(t, round/2)
		near := []*frontend{one, two}[round%2]
		// The other frontend may be rounds behind, and is not waited for.
		near.awaitEnforced()
		near.enrolMinion("web1", key)
		clean(t, a, "web1")
	}
	requireInStep(t, a, 0, one, two)
	one.enrolMinion("web1", fleettest.SaltKey(t, 50))
	requireInStep(t, a, 1, one, two)
}

func TestPKIDirsConvergeAfterAStopMidway(t *testing.T) {
	fleettest.Slow(t)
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
	fleettest.Slow(t)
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
	fleettest.Slow(t)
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
