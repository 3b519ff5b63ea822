package state

import (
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
