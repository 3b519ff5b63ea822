package authority_test

import (
	"cmp"
	"context"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

func crlTTL(ttl time.Duration) func(*authority.Options) {
	return func(o *authority.Options) { o.CRLTTL = ttl }
}

// openWith opens an authority that runs no maintenance of its own, by a clock that stands still until it is moved.
func openWith(t *testing.T, dir string, now *atomic.Int64, change func(*authority.Options)) (*authority.Authority, authority.Options) {
	t.Helper()
	opts := authority.Options{Dir: dir, Now: func() time.Time { return time.Unix(now.Load(), 0) }}
	change(&opts)
	a, err := authority.Open(t.Context(), opts)
	require.NoError(t, err)
	return a, opts
}

func stoppedClock() *atomic.Int64 {
	now := new(atomic.Int64)
	now.Store(time.Now().Unix())
	return now
}

func ownFinding(t *testing.T, a *authority.Authority, code string) *pb.HealthFinding {
	t.Helper()
	status, err := a.OwnStatus(t.Context())
	require.NoError(t, err)
	return findingIn(status, code)
}

func findingIn(status *pb.StatusResponse, code string) *pb.HealthFinding {
	for _, found := range status.GetFindings() {
		if found.GetCode() == code {
			return found
		}
	}
	return nil
}

// crlsLeft returns how long the list of each issuer has to go.
func crlsLeft(a *authority.Authority, now *atomic.Int64) (left []time.Duration) {
	for _, issuer := range a.Trust().Issuers {
		left = append(left, a.Trust().Lists[ca.IssuerID(issuer)].NextUpdate.Sub(time.Unix(now.Load(), 0)))
	}
	return left
}

func TestShortCRLsOfBothCAsAreKeptCurrent(t *testing.T) {
	t.Parallel()
	served := fleettest.StartAuthority(t)
	next := outsideRoot(t, served, true, func(c *x509.Certificate) { c.ExtraExtensions, c.IsCA, c.BasicConstraintsValid = nil, true, true })
	_, err := caService(t, served).RotateCA(t.Context(), &pb.RotateCARequest{Step: pb.Step_STEP_PUBLISH, Signed: next})
	require.NoError(t, err)
	served.Stop()
	now := stoppedClock()
	a, _ := openWith(t, served.Dir, now, crlTTL(4*time.Hour))
	pass := func(d time.Duration) { now.Add(int64(d.Seconds())) }
	requireLeft := func(want time.Duration) {
		t.Helper()
		require.NoError(t, a.MaintainOnce(t.Context()))
		require.Equal(t, []time.Duration{want, want}, crlsLeft(a, now))
		require.Nil(t, ownFinding(t, a, "crl-expiry"))
	}
	requireLeft(4 * time.Hour)
	assert.Equal(t, a.Trust().Chain.Root().NotAfter, a.Trust().Lists[ca.IssuerID(a.Trust().Chain.Root())].NextUpdate)
	pass(time.Hour)
	requireLeft(3 * time.Hour)
	pass(time.Minute)
	requireLeft(4 * time.Hour)

	pass(2*time.Hour + time.Minute)
	assert.NotNil(t, ownFinding(t, a, "crl-expiry"), "nothing has signed for half of its life")
	require.NoError(t, a.Close())

	// After such a leap the authority doubts its clock, and the list must hold either way.
	before := time.Unix(now.Load(), 0)
	pass(10 * day)
	a, _ = openWith(t, served.Dir, now, crlTTL(4*time.Hour))
	defer a.Close()
	list := a.Trust().Lists[ca.IssuerID(a.Trust().Issuers[0])]
	assert.True(t, list.ThisUpdate.Before(before))
	requireLeft(4 * time.Hour)
	assert.Equal(t, list.Number, a.Trust().Lists[ca.IssuerID(a.Trust().Issuers[0])].Number, "it is not signed over and over")
}

func TestAReloadChangesTheCRLAtOnce(t *testing.T) {
	t.Parallel()
	now := stoppedClock()
	a, opts := openWith(t, string(initDir(t)), now, crlTTL(0))
	defer a.Close()
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	running.Go(func() { a.Maintain(ctx) })
	for _, opts.CRLTTL = range []time.Duration{day, 23 * time.Hour, 7 * day, 0} {
		apply, err := a.PrepareReload(opts)
		require.NoError(t, err)
		apply()
		soon(t, "the list has the new lifetime", func() bool { return crlsLeft(a, now)[0] == cmp.Or(opts.CRLTTL, ca.CRLLifetime) })
	}
	for _, opts.CRLTTL = range []time.Duration{-day, 59 * time.Minute, 100 * 365 * day} {
		_, err := a.PrepareReload(opts)
		require.ErrorContains(t, err, "--crl-ttl")
	}
}

func TestARootsCRLIsShortOnlyWhileItIssues(t *testing.T) {
	t.Parallel()
	dir := filepath.Join(t.TempDir(), "authority")
	_, err := offline.Init(t.Context(), offline.InitOptions{Dir: dir, KeyType: ca.ECP256, SingleRoot: true})
	require.NoError(t, err)
	a := fleettest.ServeAuthority(t, dir, crlTTL(day))
	assert.LessOrEqual(t, time.Until(a.Puppet().CRLs()[0].NextUpdate), day)
	rotate(t, a, pb.Step_STEP_PUBLISH)
	rotate(t, a, pb.Step_STEP_ABANDON)
	assert.LessOrEqual(t, time.Until(a.Puppet().CRLs()[0].NextUpdate), day)
	rotate(t, a, pb.Step_STEP_PUBLISH)
	rotate(t, a, pb.Step_STEP_ACTIVATE)
	rotate(t, a, pb.Step_STEP_RETIRE)
	assert.LessOrEqual(t, time.Until(a.Puppet().CRLs()[0].NextUpdate), day)
	assert.Equal(t, chainIn(t, dir)[1].NotAfter, a.Puppet().CRLs()[1].NextUpdate, "nothing will sign it again")
}

func TestAnExportedCRLIsLong(t *testing.T) {
	t.Parallel()
	dir, out := filepath.Join(t.TempDir(), "authority"), filepath.Join(t.TempDir(), "ca")
	fleettest.ImportChecked(t, fleettest.CopyOldCA(t, "../offline/cadir/testdata/cadir-7").Options(dir))
	a := fleettest.ServeAuthority(t, dir, crlTTL(day))
	short := a.Puppet().CRLs()[0]
	assert.LessOrEqual(t, time.Until(short.NextUpdate), day)
	_, err := offline.ExportPuppet(t.Context(), a.Admin, offline.PuppetExportOptions{Dir: dir, Destination: out})
	require.NoError(t, err)
	text, err := os.ReadFile(filepath.Join(out, cadir.CRLFile))
	require.NoError(t, err)
	lists, err := ca.ParseCRLs(text)
	require.NoError(t, err)
	assert.Greater(t, time.Until(lists[0].NextUpdate), 4*365*day)
	assert.Len(t, lists[0].RevokedCertificateEntries, len(short.RevokedCertificateEntries))
}

func TestAShortCRLNamesTheHostsAtRisk(t *testing.T) {
	t.Parallel()
	served := fleettest.StartAuthority(t)
	for _, name := range []string{"stock", "timed", "stalled", "compiler"} {
		if name == "compiler" {
			_, err := frontend(served, name).CertifyCompiler(t.Context(), &pb.CertifyCompilerRequest{Csr: firstDER(fleettest.CSR(t, name, fleettest.NewKey(t)))})
			require.NoError(t, err)
		} else {
			served.Enrol(name)
		}
	}
	served.Stop()
	now := stoppedClock()
	a, opts := openWith(t, served.Dir, now, crlTTL(0))
	defer a.Close()
	db, err := a.WrapStore(t.Context(), func(b store.Backend) store.Backend { return b })
	require.NoError(t, err)
	_, err = db.Change(t.Context(), commit.Itself.Actor(), func(tx *state.Tx) error {
		for name, left := range map[string]time.Duration{"timed": 7 * time.Hour, "stalled": 5 * time.Hour} {
			held := &pb.HeldCA{Id: ca.IssuerID(a.Trust().Issuers[0]), CrlNextUpdate: timestamppb.New(opts.Now().Add(left))}
			tx.PutLastSeen(pb.Kind_KIND_PUPPET, name, &pb.LastSeen{KeyIdentity: state.HostIdentity(tx.Host(name)), Holding: &pb.Holding{Cas: []*pb.HeldCA{held}}})
		}
		return nil
	})
	require.NoError(t, err)
	assert.Nil(t, ownFinding(t, a, "crl-unrefreshed"))

	opts.CRLTTL = day
	apply, err := a.PrepareReload(opts)
	require.NoError(t, err)
	apply()
	require.NoError(t, a.MaintainOnce(t.Context()))
	for code, want := range map[string]string{"crl-unrefreshed": ": 1, such as stock", "host-crl-expiry": ": 1, such as stalled"} {
		soon(t, code, func() bool { return strings.HasSuffix(ownFinding(t, a, code).GetCause(), want) })
	}
}

func firstDER(text []byte) []byte {
	block, _ := pem.Decode(text)
	return block.Bytes
}

func testCRLTTLAtBoth(t *testing.T, server *pgtest.Server) {
	url := server.NewDatabase()
	long := fleettest.StartAuthorityOn(t, url)
	short := long.StartPeer(url, crlTTL(day))
	awaitFinding(t, long, short, "crl-ttl-differs")
	awaitFinding(t, short, long, "crl-ttl-differs")
	host := long.Enrol("web1")
	revokeNow(t, long, "web1")
	assert.True(t, long.Puppet().Lists(host.Leaf))
	assert.LessOrEqual(t, time.Until(long.Puppet().CRLs()[0].NextUpdate), day)
	short.Stop()
	soon(t, "the other's setting holds", func() bool { return time.Until(long.Puppet().CRLs()[0].NextUpdate) > 365*day })
}
