package authority

import (
	"context"
	"crypto/rand"
	"fmt"
	"math/big"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/state"
)

// CRL numbers follow the clock, in milliseconds.
const (
	// crlLeap takes a restore past the numbers of the lost history, even if its clock is behind.
	crlLeap = 10 * year
	// maxCRLRaise keeps a frontend from using the numbers up.
	maxCRLRaise = 200 * year
)

func millis(t time.Time) uint64 { return uint64(max(t.UnixMilli(), 0)) }

// BeginEpoch records that the store was restored.
func BeginEpoch(tx *state.Tx, trust *state.Trust) {
	backedUp, previous := tx.HeadTime(), tx.Epoch()
	age := max(tx.Now().Sub(backedUp), 0)
	clock := millis(backedUp.Add(age).Add(crlLeap))
	floor := new(big.Int).SetUint64(clock)
	for _, issuer := range trust.Issuers {
		// A number that is ahead of the clock has grown by less than one a millisecond.
		last := state.AboveFloor(trust.Lists[ca.IssuerID(issuer)].RevocationList, previous).Number
		if last != nil {
			floor = larger(floor, new(big.Int).Add(last, big.NewInt(age.Milliseconds())))
		}
	}
	epoch := &pb.Epoch{Id: rand.Text(), Began: timestamppb.New(tx.Now()), BackupTime: timestamppb.New(backedUp), CrlFloor: floor.Bytes()}
	if previous != nil {
		epoch.EarlierIds = append(previous.GetEarlierIds(), previous.GetId())
	}
	tx.PutEpoch(epoch)
	tx.RaiseCRLGeneration(clock)
	tx.Log(&pb.Event{Action: pb.Action_ACTION_RESTORED, Detail: fmt.Sprintf("from a backup of %s; all tokens and sessions are void", backedUp.Format(time.RFC3339))})
}

func larger(a, b *big.Int) *big.Int {
	if a.Cmp(b) < 0 {
		return b
	}
	return a
}

// OutrunCRLs sees that a restored authority's CRLs are newer than those that a frontend has served.
func (a *Authority) OutrunCRLs(ctx context.Context, c Caller, report *pb.Report) error {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return err
	}
	trust, limit := a.Trust(), millis(a.now().Add(maxCRLRaise))
	seen, generation := new(big.Int), report.GetCrlGenerationSeen()
	for _, issuer := range trust.Issuers {
		id := ca.IssuerID(issuer)
		own, theirs := trust.Lists[id].Number, new(big.Int).SetBytes(report.GetCrlNumbers()[id])
		if own != nil && theirs.Cmp(own) > 0 && new(big.Int).Sub(theirs, own).Cmp(big.NewInt(maxCRLRaise.Milliseconds())) < 0 {
			seen = larger(seen, theirs)
		}
	}
	if generation <= trust.Generation || generation > limit {
		generation = 0
	}
	if seen.Sign() == 0 && generation == 0 {
		return nil
	}
	if _, err := a.commit.Change(ctx, c, func(tx *state.Tx) error {
		epoch := tx.Epoch()
		if epoch != nil && generation > 0 {
			tx.RaiseCRLGeneration(generation)
		}
		if epoch != nil && seen.Cmp(new(big.Int).SetBytes(epoch.GetCrlFloor())) > 0 {
			epoch.CrlFloor = seen.Bytes()
			tx.PutEpoch(epoch)
			tx.Log(&pb.Event{Action: pb.Action_ACTION_RESTORED, Detail: fmt.Sprintf("CRL numbers go on from %s, which a frontend has served", seen)})
		}
		return nil
	}); err != nil {
		return err
	}
	return a.signer.RefreshCRLs(ctx)
}
