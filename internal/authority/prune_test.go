package authority_test

import (
	"crypto"
	"crypto/x509"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/recovery"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

// live lets days pass as they do for an authority that runs, and prunes.
func (r *rig) live(days int) {
	for range 2 * days {
		r.clock.advance(12 * time.Hour)
		require.NoError(r.t, r.Clock().Failure())
	}
	require.NoError(r.t, r.MaintainOnce(r.ctx))
	require.NoError(r.t, r.Prune(r.ctx))
}

// enrolFor admits a host by a token of its own, with certificates that last so long.
func (r *rig) enrolFor(name string, key crypto.Signer, ttl time.Duration) {
	request := agentToken(name)
	request.Terms, request.Kind = &pb.Terms{CertTtl: durationpb.New(ttl)}, pb.Kind_KIND_PUPPET
	require.NotNil(r.t, r.must(r.submitting(name, fleettest.CSRWithPassword(r.t, name, key, r.tokenFor(request).Reveal()))))
}

func (r *rig) renew(name string, key crypto.Signer) {
	said := &pb.CheckIn{Name: name, Within: durationpb.New(999 * day), Time: timestamppb.New(r.Clock().Now())}
	reply, err := r.CheckIn(r.ctx, anyone, signedBy(r.t, key, said))
	require.NoError(r.t, err)
	require.Empty(r.t, reply.GetRefusal())
}

// keysOf returns the keys of some tables of a store.
func keysOf(t *testing.T, db *state.DB, tables ...string) (keys []string) {
	t.Helper()
	require.NoError(t, db.View(t.Context(), func(v *state.View) error {
		return v.Dump(1<<20, func(entries []*pb.StoreEntry) error {
			for _, entry := range entries {
				for _, table := range tables {
					if key := string(entry.GetKey()); strings.HasPrefix(key, table) {
						keys = append(keys, key)
					}
				}
			}
			return nil
		})
	}))
	return keys
}

// certified returns a name for each certificate of a host that is on record.
func (r *rig) certified() (names []string) {
	for _, key := range keysOf(r.t, r.db, "issued/1/") {
		name, _, _ := strings.Cut(strings.TrimPrefix(key, "issued/1/"), "\x00")
		names = append(names, name)
	}
	return names
}

func testPruning(t *testing.T, database *postgres.URL) {
	t.Helper()
	r, keys := newRig(t, pristineCA(t, false), database), map[string]crypto.Signer{}
	for _, name := range []string{"cleaned", "gone", "leaked", "renewing", "revoked", "sleeper"} {
		keys[name] = fleettest.NewKey(t)
		r.enrolFor(name, keys[name], 7*day)
	}
	cleaned := r.must(func() (*x509.Certificate, error) { return certificateOf(r.Host(r.ctx, "cleaned")) }).SerialNumber.Text(16)
	r.must(r.deciding(r.revoke, fleettest.Names("revoked"), changed))
	_, err := r.Revoke(r.ctx, r.admin, fleettest.Names("leaked"), state.ReasonKeyCompromise)
	require.NoError(t, err)
	r.must(r.deciding(r.Clean, fleettest.Names("cleaned", "leaked"), changed))
	r.frontend()
	r.member(pb.Role_ROLE_ADMIN, "visitor")
	unspent, spent := agentToken("later"), agentToken("withdrawn")
	unspent.Ttl, spent.Ttl = durationpb.New(365*day), durationpb.New(365*day)
	later := r.tokenFor(unspent)
	_, err = r.RevokeToken(r.ctx, r.admin, token.ID(r.tokenFor(spent).PublicKey()))
	require.NoError(t, err)

	r.live(6)
	r.renew("renewing", keys["renewing"])
	r.live(1)
	r.live(29)
	assert.Equal(t, []string{"cleaned", "gone", "leaked", "renewing", "renewing", "revoked", "sleeper"}, r.certified(), "all is within the grace")
	r.renew("sleeper", keys["sleeper"])
	assert.Contains(t, strings.Join(keysOf(t, r.db, "revoked/"), " "), cleaned)
	r.live(2)
	assert.Equal(t, []string{"leaked", "renewing", "revoked", "sleeper"}, r.certified())
	assert.Equal(t, []string{"host/renewing", "host/revoked", "host/sleeper"}, keysOf(t, r.db, "host/"))
	assert.NotContains(t, strings.Join(keysOf(t, r.db, "revoked/"), " "), cleaned)
	assert.Equal(t, []string{"token/" + token.ID(later.PublicKey())}, keysOf(t, r.db, "token/", "redemption/", "reserved/"))
	r.checkSound()

	// A replica that follows the log holds the same.
	replica, err := state.OpenFile(r.ctx, filepath.Join(t.TempDir(), "replica"), time.Now)
	require.NoError(t, err)
	defer replica.Close()
	entries, err := state.Read(r.ctx, r.db, func(v *state.View) []*pb.LogEntry { return v.Entries(0, 1<<30) })
	require.NoError(t, err)
	_, err = replica.Follow(r.ctx, entries, nil)
	require.NoError(t, err)
	public := []string{"host/", "issu", "state/", "revoked/"}
	assert.Equal(t, keysOf(t, r.db, public...), keysOf(t, replica, public...))

	_, err = r.requesting("revoked")()
	requireKind(t, err, errkind.Conflict, "revoked certificate")
	_, _ = r.submitting("other", fleettest.CSR(t, "other", keys["leaked"]))()
	_, err = r.deciding(r.sign, fleettest.Names("other"), changed)()
	require.ErrorContains(t, err, "compromised")
	r.enrolFor("gone", fleettest.NewKey(t), day)
	shown, err := r.Show(r.ctx, r.admin, &pb.ShowRequest{Name: "gone"})
	require.NoError(t, err)
	assert.Equal(t, []string{"TOKEN_CREATED", "REQUESTED", "SIGNED", "CLEANED", "TOKEN_CREATED", "REQUESTED", "SIGNED"}, actions(shown), "the log keeps everything")

	// Only the log still has this key.
	_, err = r.Revoke(r.ctx, r.admin, fleettest.Names("cleaned"), state.ReasonKeyCompromise)
	require.NoError(t, err)
	assert.Contains(t, keysOf(t, r.db, "compromised/"), "compromised/"+state.KeyIdentity(keys["cleaned"].Public()))

	r.live(400)
	require.NoError(t, r.db.View(r.ctx, func(v *state.View) error {
		assert.Equal(t, []string{"fe1"}, v.Holders(pb.Role_ROLE_FRONTEND), "a frontend that let its certificate end may still be serving")
		assert.Equal(t, []string{"local"}, v.Holders(pb.Role_ROLE_ADMIN))
		assert.True(t, v.Host("revoked").GetRevoked())
		return nil
	}))
	assert.Empty(t, keysOf(t, r.db, "token/"))
}

func TestWhatHasEndedLeavesAndWhatBarsStays(t *testing.T) {
	t.Parallel()
	testPruning(t, nil)
}

func TestWhatHasEndedLeavesADatabase(t *testing.T) {
	t.Parallel()
	at, err := postgres.Parse(pgtest.Start(t).NewDatabase())
	require.NoError(t, err)
	testPruning(t, at)
}

func TestPruningAnImportedCAKeepsItsCounterAndItsRevokedNames(t *testing.T) {
	t.Parallel()
	old, dir := fleettest.NewOldCA(t, fleettest.NewKey(t)), filepath.Join(t.TempDir(), "authority")
	soon := func(c *x509.Certificate) { c.NotAfter = time.Now().Add(day) }
	old.Sign("alive")
	old.Sign("ended", soon)
	old.Issue("fileless", fleettest.NewKey(t).Public(), soon)
	old.Issue("barred", fleettest.NewKey(t).Public(), soon)
	old.Sign("salted", soon)
	old.Sign("long-ended", func(c *x509.Certificate) { c.NotBefore, c.NotAfter = time.Now().Add(-99*day), time.Now().Add(-90*day) })
	old.Sign("latest", soon)
	fleettest.ImportChecked(t, old.Options(dir))
	r := newRig(t, dir, nil)
	r.must(r.deciding(r.revoke, fleettest.Names("barred"), changed))
	_, err := r.db.Change(r.ctx, nil, func(tx *state.Tx) error {
		tx.PutMinion(&pb.Minion{Id: "salted", Keys: []*pb.SaltKey{{Identity: "a", State: pb.State_STATE_REJECTED, Since: timestamppb.Now()}}})
		return nil
	})
	require.NoError(t, err)

	r.live(6)
	assert.Contains(t, r.certified(), "long-ended", "the date of the import may have been wrong")
	r.live(34)
	assert.Equal(t, []string{"alive", "barred", "latest", "salted"}, r.certified())
	assert.Equal(t, []string{"host/alive", "host/salted"}, keysOf(t, r.db, "host/"))
	_, err = r.requesting("barred")()
	requireKind(t, err, errkind.Conflict, "fleetpki clean barred")
	r.checkSound()
}

func TestPruningWaitsForWhatARestoreLost(t *testing.T) {
	t.Parallel()
	r := newRig(t, pristineCA(t, false), nil)
	r.frontend()
	r.enrolFor("web1", fleettest.NewKey(t), time.Hour)
	change := func(fn func(*state.Tx)) {
		_, err := r.db.Change(r.ctx, nil, func(tx *state.Tx) error {
			fn(tx)
			return nil
		})
		require.NoError(t, err)
	}
	change(func(tx *state.Tx) { recovery.BeginEpoch(tx, r.Trust()) })
	_, err := r.Clean(r.ctx, r.admin, fleettest.Names("unheard-of"))
	require.NoError(t, err)
	r.live(40)
	assert.Equal(t, []string{"web1"}, r.certified(), "the frontend may remember its revocation")

	change(func(tx *state.Tx) { tx.PutHandedOver("fe1") })
	r.live(1)
	assert.Empty(t, r.certified())
	assert.NotEmpty(t, keysOf(t, r.db, "withdrawal/"))
	r.live(365)
	assert.Empty(t, keysOf(t, r.db, "withdrawal/"))
}

func TestAWrongDatePrunesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t, pristineCA(t, false), nil)
	r.enrolFor("web1", fleettest.NewKey(t), time.Hour)
	r.clock.advance(34 * day)
	r.live(6)
	assert.Equal(t, []string{"web1"}, r.certified(), "a leap is in doubt for a week")
	require.NoError(t, r.Close())

	// So is a date that an admin has confirmed, also after another start.
	then := time.Now().AddDate(9, 0, 0)
	for _, trusted := range []string{dateOf(then), ""} {
		a, err := authority.Open(t.Context(), authority.Options{Dir: string(r.dir), Now: func() time.Time { return then }, TrustClock: trusted})
		require.NoError(t, err)
		require.NoError(t, a.Prune(t.Context()))
		_, err = a.Host(t.Context(), "web1")
		require.NoError(t, err)
		require.NoError(t, a.Close())
	}
}
