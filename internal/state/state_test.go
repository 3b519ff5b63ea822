package state

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
)

func openDB(t *testing.T) *DB {
	t.Helper()
	backend, err := bolt.Open(filepath.Join(t.TempDir(), "db"))
	require.NoError(t, err)
	db, err := Open(t.Context(), backend, time.Now)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	return db
}

func write(t *testing.T, db *DB, fn func(*Tx)) {
	t.Helper()
	_, err := db.Change(t.Context(), nil, func(tx *Tx) error {
		fn(tx)
		return nil
	})
	require.NoError(t, err)
}

func read[T any](t *testing.T, db *DB, fn func(*View) T) T {
	t.Helper()
	found, err := Read(t.Context(), db, fn)
	require.NoError(t, err)
	return found
}

func dump(t *testing.T, db *DB, prefixes ...string) map[string]string {
	return read(t, db, func(v *View) map[string]string {
		all := map[string]string{}
		for _, prefix := range prefixes {
			for key, value := range v.r.Scan(prefix, "") {
				all[key] = string(value)
			}
		}
		return all
	})
}

func randomChange(random *rand.Rand) func(*Tx) {
	return func(tx *Tx) {
		name := fmt.Sprint("n", random.IntN(12))
		hosts := []*pb.Host{{}, {Request: &pb.Request{Der: present}}, {Certificate: present}, {Certificate: present, Revoked: true}}
		host := hosts[random.IntN(len(hosts))]
		host.Name = name
		tx.PutHost(host)
		minion := &pb.Minion{Id: name}
		for range random.IntN(3) {
			minion.Keys = append(minion.Keys, &pb.SaltKey{State: pb.State_STATE_PENDING + pb.State(random.IntN(4))})
		}
		tx.PutMinion(minion)
		switch held := tx.IssuedTo(pb.Role_ROLE_AGENT, name); {
		case len(held) == 0 || random.IntN(2) == 0:
			tx.PutIssuance(&pb.Issuance{IssuerId: "ca", Serial: fmt.Append(nil, random.Uint64()), Grant: &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: name}})
		case held[0].GetRevocation() == nil:
			tx.Revoke(held[0], 0)
		default:
			held[0].Pruned = true
			tx.PutIssuance(held[0])
		}
	}
}

func TestSnapshotTakenDuringChangesConverges(t *testing.T) {
	for seed := range uint64(5) {
		random := rand.New(rand.NewPCG(seed, 1))
		authority, replica := openDB(t), openDB(t)
		for range 20 {
			write(t, authority, randomChange(random))
		}
		start, copied := read(t, authority, (*View).Head), &Copy{DB: replica}
		for cursor := ""; ; {
			page := read(t, authority, func(v *View) (page []*pb.Record) {
				page, cursor = v.Records(cursor, 60)
				return page
			})
			if len(page) == 0 {
				break
			}
			require.NoError(t, copied.Load(t.Context(), page))
			write(t, authority, randomChange(random))
		}
		require.NoError(t, copied.Finish(t.Context(), start))
		_, err := replica.Follow(t.Context(), read(t, authority, func(v *View) []*pb.LogEntry { return v.Entries(start.Revision, 1<<20) }), nil)
		require.NoError(t, err)

		tables := []string{hostPrefix, minionPrefix, statePrefix, issuancePrefix, issuedPrefix, "meta/"}
		assert.Equal(t, dump(t, authority, tables...), dump(t, replica, tables...))
		for s := pb.State_STATE_REQUESTED; s <= pb.State_STATE_DENIED; s++ {
			assert.Len(t, dump(t, replica, stateKey(s, "")), int(read(t, replica, func(v *View) uint64 { return v.Count(s) })))
		}
	}
}

func TestReplicaFollowsOnlyItsOwnHistory(t *testing.T) {
	entries := func(names ...string) []*pb.LogEntry {
		db := openDB(t)
		for _, name := range names {
			write(t, db, func(tx *Tx) { tx.PutHost(&pb.Host{Name: name, Certificate: present}) })
		}
		return read(t, db, func(v *View) []*pb.LogEntry { return v.Entries(0, 1<<20) })
	}
	ours, theirs := entries("a", "b", "c"), entries("x", "b")
	replica := openDB(t)
	_, err := replica.Follow(t.Context(), ours[:1], &pb.CRLSet{Generation: 5})
	require.NoError(t, err)
	before := dump(t, replica, "")

	for name, tt := range map[string]struct {
		entries []*pb.LogEntry
		crls    *pb.CRLSet
	}{
		"a repeat":        {ours[:1], nil},
		"a gap":           {ours[2:], nil},
		"another history": {theirs[1:], nil},
		"altered bytes":   {[]*pb.LogEntry{{Revision: 2, Hash: ours[1].GetHash(), Change: ours[2].GetChange()}}, nil},
		"older CRLs":      {ours[1:], &pb.CRLSet{Generation: 4}},
	} {
		_, err := replica.Follow(t.Context(), tt.entries, tt.crls)
		assert.Equal(t, errkind.Conflict, errkind.Of(err), name)
		assert.Equal(t, before, dump(t, replica, ""), name)
	}
}

func TestFailedChangeLeavesNoTrace(t *testing.T) {
	db := openDB(t)
	before, cause := dump(t, db, ""), errors.New("refused")
	_, err := db.Change(t.Context(), nil, func(tx *Tx) error {
		tx.PutHost(&pb.Host{Name: "web1", Certificate: present})
		return cause
	})
	require.ErrorIs(t, err, cause)
	assert.Equal(t, before, dump(t, db, ""))
}

func TestDamagedRecordFailsClosed(t *testing.T) {
	db := openDB(t)
	require.NoError(t, db.store.Update(t.Context(), func(w store.Writer) error {
		w.Put(hostPrefix+"web1", []byte{0xff})
		return nil
	}))
	_, err := Read(t.Context(), db, func(v *View) *pb.Host { return v.Host("web1") })
	require.ErrorIs(t, err, ErrDamaged)
}

func TestRefusalsAndTokensStayOutOfTheLog(t *testing.T) {
	db := openDB(t)
	write(t, db, func(tx *Tx) {
		tx.PutToken("id", &pb.Token{Uses: 1})
		for i := range 100 {
			tx.PutRefusal(nil, &pb.Event{Name: "web1", Detail: strings.Repeat("x", i)})
		}
	})
	kept := read(t, db, func(v *View) []*pb.HistoryItem { return v.Refusals("web1") })
	require.Len(t, kept, refusalsPerSlot)
	assert.Len(t, kept[len(kept)-1].GetEvent().GetDetail(), 99)
	assert.Zero(t, read(t, db, (*View).Head).Revision)
	assert.Empty(t, read(t, db, func(v *View) []*pb.Record {
		records, _ := v.Records("", 1<<20)
		return records
	}))
}
