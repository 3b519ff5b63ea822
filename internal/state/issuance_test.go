package state

import (
	"crypto"
	"iter"
	"math/big"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

func TestRevocationsComeBackWholeAndInOrder(t *testing.T) {
	db, now := openDB(t), time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)
	want := []ca.Revoked{
		{Serial: big.NewInt(2), Time: time.Date(1969, 1, 1, 0, 0, 0, 0, time.UTC), Reason: 1},
		{Serial: big.NewInt(0xff), Time: now, NotAfter: time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC)},
		{Serial: big.NewInt(0x100), Time: now, NotAfter: now.Add(time.Hour), Reason: 9},
		{Serial: new(big.Int).Lsh(big.NewInt(1), 159), Time: now},
	}
	write(t, db, func(tx *Tx) {
		for _, r := range slices.Backward(want) {
			i := &pb.Issuance{IssuerId: "ours", Serial: r.Serial.Bytes(), Revocation: &pb.Revocation{Time: timestamppb.New(r.Time), Reason: int32(r.Reason)}}
			if !r.NotAfter.IsZero() {
				i.NotAfter = timestamppb.New(r.NotAfter)
			}
			tx.PutIssuance(i)
		}
		tx.PutIssuance(&pb.Issuance{IssuerId: "ours", Serial: []byte{3}})
		tx.PutIssuance(&pb.Issuance{IssuerId: "ours2", Serial: []byte{4}, Revocation: &pb.Revocation{}})
	})
	all := func(v *View) []ca.Revoked { return slices.Collect(v.Revocations("ours")) }
	assert.Equal(t, want, read(t, db, all))

	for _, damaged := range [][]byte{[]byte("short"), make([]byte, serialOffset), append(make([]byte, serialOffset), 6)} {
		write(t, db, func(tx *Tx) { tx.w.Put(revokedPrefix+"ours/0001/05", damaged) })
		_, err := Read(t.Context(), db, all)
		require.ErrorIs(t, err, ErrDamaged, "a CRL must not be signed without an entry")
	}
}

func TestWhatAnEarlierReleaseRevokedAsCompromisedIsIndexed(t *testing.T) {
	db, now := openDB(t), time.Now()
	root, err := ca.NewRoot("root", newTestKey(t), now, time.Hour)
	require.NoError(t, err)
	crl, err := root.SignCRL(nil, nil, now)
	require.NoError(t, err)
	id := ca.IssuerID(root.Certificate())
	write(t, db, func(tx *Tx) {
		tx.PutChain(&pb.Chain{Bundle: ca.EncodeCertificate(root.Certificate().Raw), IssuerIds: []string{id}})
		tx.PutCRLs(&pb.CRL{IssuerId: id, Der: crl})
	})
	identities := map[int32]string{}
	for name, reason := range map[string]int32{"stolen": ReasonKeyCompromise, "retired": ReasonCessationOfOperation} {
		cert, err := root.Issue(ca.Subject{Name: name, PublicKey: newTestKey(t).Public()}, ca.Node, now, time.Hour)
		require.NoError(t, err)
		write(t, db, func(tx *Tx) {
			tx.PutIssuance(NewIssuance(cert, root.Certificate(), &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: name}))
			tx.PutHost(&pb.Host{Name: name, Certificate: cert.Raw})
			tx.Log(&pb.Event{Name: name})
		})
		write(t, db, func(tx *Tx) { tx.FreeHost(name, reason) })
		identities[reason] = KeyIdentity(cert.PublicKey)
	}
	compromised := func(reason int32) bool {
		return read(t, db, func(v *View) bool { return v.Compromised(identities[reason]) })
	}
	require.True(t, compromised(ReasonKeyCompromise))
	write(t, db, func(tx *Tx) { tx.w.Delete(compromisedPrefix + identities[ReasonKeyCompromise]) })

	require.NoError(t, db.IndexEarlierCompromises(t.Context()))
	assert.True(t, compromised(ReasonKeyCompromise))
	assert.False(t, compromised(ReasonCessationOfOperation))
}

func newTestKey(t *testing.T) crypto.Signer {
	t.Helper()
	key, err := ca.ECP256.Generate()
	require.NoError(t, err)
	return key
}

// countingReader counts the keys that a decision reads.
type countingReader struct {
	store.Reader
	keys *int
}

func (r countingReader) Get(key string) []byte {
	*r.keys++
	return r.Reader.Get(key)
}

func (r countingReader) Scan(prefix, after string) iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		for key, value := range r.Reader.Scan(prefix, after) {
			if *r.keys++; !yield(key, value) {
				return
			}
		}
	}
}

func TestADecisionReadsNoMoreOfANameThatWasOftenReused(t *testing.T) {
	db, serial := openDB(t), 0
	readAfter := func(cycles int) (keys int) {
		for range cycles {
			serial++
			write(t, db, func(tx *Tx) {
				tx.PutIssuance(&pb.Issuance{IssuerId: "ca", Serial: []byte{byte(serial)}, Grant: &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: "web1"}})
				tx.FreeHost("web1", ReasonCessationOfOperation)
			})
		}
		return read(t, db, func(v *View) int {
			v.r = countingReader{v.r, &keys}
			assert.False(t, v.HoldsSerials("web1", time.Now()))
			assert.Empty(t, v.UnrevokedCertificates(pb.Role_ROLE_AGENT, "web1"))
			assert.Empty(t, v.Certname("web1", time.Now()).SerialOnly)
			assert.Len(t, v.History("web1", 1), 2)
			return keys
		})
	}
	assert.Equal(t, readAfter(2), readAfter(30))
}
