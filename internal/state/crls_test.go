package state

import (
	"crypto/sha256"
	"math/big"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
)

// lister is an authority's store with a root that signs its lists.
type lister struct {
	*DB
	t    *testing.T
	root *ca.Issuer
	id   string
}

func newLister(t *testing.T) lister {
	root, err := ca.NewRoot("root", newTestKey(t), time.Now(), time.Hour)
	require.NoError(t, err)
	l := lister{openDB(t), t, root, ca.IssuerID(root.Certificate())}
	write(t, l.DB, func(tx *Tx) {
		tx.PutChain(&pb.Chain{Bundle: ca.EncodeCertificate(root.Certificate().Raw), IssuerIds: []string{l.id}})
	})
	return l
}

func (l lister) sign(entries int) []byte {
	revoked := make([]ca.Revoked, entries)
	for n := range revoked {
		revoked[n] = ca.Revoked{Serial: big.NewInt(1<<40 + int64(n)), Time: time.Unix(1e9, 0)}
	}
	der, err := l.root.SignCRL(revoked, nil, time.Now())
	require.NoError(l.t, err)
	return der
}

func (l lister) put(der []byte) {
	write(l.t, l.DB, func(tx *Tx) { tx.PutCRLs(&pb.CRL{IssuerId: l.id, Der: der, Revision: tx.Head().Revision}) })
}

// update returns what a replica would be sent.
func (l lister) update(replica *DB) (entries []*pb.LogEntry, set *pb.CRLSet, pages [][]byte) {
	held, head := read(l.t, replica, (*View).HeldCRLs), read(l.t, replica, (*View).Head)
	require.NoError(l.t, l.View(l.t.Context(), func(v *View) error {
		entries = v.Entries(head.Revision, 1<<20)
		set, pages = v.CRLsFor(held)
		return nil
	}))
	return entries, set, pages
}

func TestAReplicaPutsTogetherTheListThatWasSigned(t *testing.T) {
	t.Parallel()
	l, replica := newLister(t), openDB(t)
	for _, tt := range []struct{ entries, sent, stored int }{{0, 0, 0}, {3000, 7, 7}, {3001, 2, 7}, {1000, 3, 3}, {3, 0, 0}, {200, 2, 2}} {
		der := l.sign(tt.entries)
		l.put(der)
		entries, set, pages := l.update(replica)
		assert.Len(t, pages, tt.sent)
		_, err := replica.Follow(t.Context(), entries, set, pages...)
		require.NoError(t, err)

		text, digest := ca.EncodeCRL(der), sha256.Sum256(ca.EncodeCRL(der))
		signed, err := ca.ParseCRL(der)
		require.NoError(t, err)
		for _, db := range []*DB{l.DB, replica} {
			assert.Len(t, dump(t, db, crlPagePrefix), tt.stored)
			assert.Equal(t, der, read(t, db, (*View).CRLs).GetCrls()[0].GetDer())
			for _, trust := range []*Trust{db.Trust(), reopened(t, db)} {
				list := trust.Lists[l.id]
				assert.Equal(t, text, trust.CRLs.PEM())
				assert.Equal(t, digest[:], trust.CRLs.Digest())
				assert.Equal(t, tt.entries, list.Revoked)
				assert.Equal(t, []time.Time{signed.ThisUpdate, signed.NextUpdate}, []time.Time{list.ThisUpdate, list.NextUpdate})
				assert.Equal(t, signed.Number, list.Number)
			}
		}
	}
}

// reopened returns the Trust that a new process would read.
func reopened(t *testing.T, db *DB) *Trust {
	fresh := &DB{store: db.store, now: db.now}
	require.NoError(t, fresh.reloadTrust(t.Context()))
	return fresh.Trust()
}

func TestAListWithAWrongPageIsNotTaken(t *testing.T) {
	t.Parallel()
	l, replica := newLister(t), openDB(t)
	l.put(l.sign(1000))
	entries, set, pages := l.update(replica)
	_, err := replica.Follow(t.Context(), entries, set, pages...)
	require.NoError(t, err)
	before, served := dump(t, replica, ""), replica.Trust()

	l.put(l.sign(1001))
	_, set, pages = l.update(replica)
	altered := slices.Clone(pages[1])
	altered[0]++
	for name, sent := range map[string][][]byte{"none": nil, "too few": pages[:1], "altered": {pages[0], altered}} {
		_, err := replica.Follow(t.Context(), nil, set, sent...)
		require.ErrorIs(t, err, errPageLacking, name)
		assert.Equal(t, before, dump(t, replica, ""), name)
		assert.Same(t, served, replica.Trust(), name)
	}
	set.Crls[0].Pages.Digests = nil
	_, err = replica.Follow(t.Context(), nil, set, pages...)
	require.ErrorContains(t, err, "unreadable")
}

func TestADamagedPageIsFound(t *testing.T) {
	t.Parallel()
	l := newLister(t)
	l.put(l.sign(1000))
	write(t, l.DB, func(tx *Tx) { tx.w.Put(crlPageKey(l.id, 1), make([]byte, pageBytes)) })
	require.ErrorIs(t, (&DB{store: l.store, now: l.now}).reloadTrust(t.Context()), ErrDamaged)
	reply, err := l.Verify(t.Context(), t.TempDir(), nil)
	require.NoError(t, err)
	assert.Contains(t, reply.GetFault(), "not the page that was signed")
}

func TestALongListOfFormatOneIsServedAndThenCut(t *testing.T) {
	t.Parallel()
	l := newLister(t)
	der := l.sign(1000)
	write(t, l.DB, func(tx *Tx) {
		tx.put(crlsKey, &pb.CRLSet{Generation: 1, Crls: []*pb.CRL{{IssuerId: l.id, Der: der, Revision: 1}}})
	})
	assert.Equal(t, ca.EncodeCRL(der), reopened(t, l.DB).CRLs.PEM())
	_, ok := l.unlisted()
	assert.False(t, ok, "nothing would show damage in it")

	write(t, l.DB, func(tx *Tx) { tx.RaiseCRLGeneration(1) })
	assert.Len(t, dump(t, l.DB, crlPagePrefix), 3)
	assert.Equal(t, ca.EncodeCRL(der), reopened(t, l.DB).CRLs.PEM())
}

func (l lister) unlisted() (serials []int64, ok bool) {
	require.NoError(l.t, l.View(l.t.Context(), func(v *View) error {
		var revoked []ca.Revoked
		_, revoked, ok = v.Unlisted(l.id)
		for _, r := range revoked {
			serials = append(serials, r.Serial.Int64())
		}
		return nil
	}))
	return serials, ok
}

func TestAListIsAddedToOnlyIfAllThatItLacksIsKnown(t *testing.T) {
	t.Parallel()
	l := newLister(t)
	long := l.sign(200)
	revocation := func(issuerID string, serial byte) *pb.Issuance {
		return &pb.Issuance{IssuerId: issuerID, Serial: []byte{serial}, Revocation: &pb.Revocation{Time: timestamppb.Now()}}
	}
	revoke := func(serials ...byte) {
		write(t, l.DB, func(tx *Tx) {
			for _, serial := range serials {
				tx.PutIssuance(revocation(l.id, serial))
				tx.PutIssuance(revocation("another", serial+1))
			}
		})
	}
	for name, gap := range map[string]func(){
		"a restore": func() { write(t, l.DB, func(tx *Tx) { tx.PutEpoch(&pb.Epoch{Id: "new"}) }) },
		"an earlier release": func() {
			write(t, l.DB, func(tx *Tx) { tx.record(&pb.Record{Value: &pb.Record_Issuance{Issuance: revocation(l.id, 8)}}) })
		},
		"many changes": func() {
			for range maxRecentRevocations {
				revoke(8)
			}
		},
	} {
		l.put(long)
		revoke(1, 3)
		write(t, l.DB, func(tx *Tx) { tx.PutIssuance(&pb.Issuance{IssuerId: l.id, Serial: []byte{4}}) })
		revoke(5)
		serials, ok := l.unlisted()
		assert.True(t, ok, name)
		assert.Equal(t, []int64{5, 3, 1}, serials, name)

		gap()
		for range 2 {
			_, ok = l.unlisted()
			assert.False(t, ok, name)
			revoke(9)
		}
	}
}
