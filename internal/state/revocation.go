package state

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"iter"
	"math/big"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
)

// The index of revocations holds all that a CRL needs, so that making one is a
// single scan. Its values are three big-endian words (the Unix times of revocation
// and expiry, and the reason) and then the serial: protobuf decodes too slowly.
const (
	word         = 8
	serialOffset = 3 * word
)

// RevokedEntry returns a revoked certificate as a CRL lists it.
func RevokedEntry(i *pb.Issuance) ca.Revoked {
	r := ca.Revoked{
		Serial: new(big.Int).SetBytes(i.GetSerial()),
		Time:   i.GetRevocation().GetTime().AsTime(),
		Reason: int(i.GetRevocation().GetReason()),
	}
	if i.GetNotAfter() != nil {
		r.NotAfter = i.GetNotAfter().AsTime()
	}
	return r
}

// Revocations yields the revoked certificates of an issuer, in the order of their serials.
func (v *View) Revocations(issuerID string) iter.Seq[ca.Revoked] {
	return func(yield func(ca.Revoked) bool) {
		table := revokedPrefix + issuerID + "/"
		var wanted []byte
		for key, value := range v.r.Scan(table, "") {
			// Any bytes would decode, and a wrong serial would take a certificate off the CRL.
			wanted = appendSerial(wanted[:0], value[min(serialOffset, len(value)):])
			if len(value) < serialOffset || key[len(table):] != string(wanted) {
				v.fail(fmt.Errorf("%w %q: its value is not of that serial", ErrDamaged, key))
				return
			}
			field := func(n int) int64 { return int64(binary.BigEndian.Uint64(value[n*word:])) } //nolint:gosec // It was stored as signed.
			if !yield(ca.Revoked{
				Serial: new(big.Int).SetBytes(value[serialOffset:]),
				Time:   time.Unix(field(0), 0).UTC(), NotAfter: time.Unix(field(1), 0).UTC(), Reason: int(field(2)),
			}) {
				return
			}
		}
	}
}

// LastRevocation returns the revision at which an issuer's revocations last changed.
func (v *View) LastRevocation(issuerID string) uint64 { return v.number(revokedAtPrefix + issuerID) }

func (tx *Tx) indexRevocation(i *pb.Issuance) {
	r, serial := RevokedEntry(i), i.GetSerial()
	value := make([]byte, 0, serialOffset+len(serial))
	for _, field := range []int64{r.Time.Unix(), r.NotAfter.Unix(), int64(r.Reason)} {
		value = binary.BigEndian.AppendUint64(value, uint64(field)) //nolint:gosec // It is read back as signed.
	}
	tx.w.Put(revokedPrefix+i.GetIssuerId()+"/"+string(appendSerial(nil, serial)), append(value, serial...))
	tx.putNumber(revokedAtPrefix+i.GetIssuerId(), tx.Head().Revision+1)
	tx.revokedSomething = true
}

// appendSerial puts the length first, so that keys sort as the numbers do.
func appendSerial(key, serial []byte) []byte {
	length := uint16(len(serial)) //nolint:gosec // No store holds a key that long.
	key = hex.AppendEncode(key, binary.BigEndian.AppendUint16(nil, length))
	return hex.AppendEncode(append(key, '/'), serial)
}
