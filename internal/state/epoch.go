package state

import (
	"crypto/x509"
	"math/big"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/certuri"
	"github.com/fleetpki/fleetpki/internal/errkind"
)

// Epoch returns the record of the latest restore, or nil.
func (v *View) Epoch() *pb.Epoch { return get[pb.Epoch](v, epochKey) }

// PutEpoch records a restore, or a higher floor for CRL numbers. Each issuer's CRL is then due.
func (tx *Tx) PutEpoch(epoch *pb.Epoch) { tx.record(&pb.Record{Value: &pb.Record_Epoch{Epoch: epoch}}) }

func (tx *Tx) applyEpoch(epoch *pb.Epoch) {
	tx.put(epochKey, epoch)
	for _, id := range tx.Chain().GetIssuerIds() {
		tx.putNumber(revokedAtPrefix+id, tx.Head().Revision+1)
	}
}

// RaiseCRLGeneration puts the set of CRLs past a generation that frontends may have seen.
func (tx *Tx) RaiseCRLGeneration(seen uint64) {
	set := tx.CRLs()
	tx.putCRLSet(&pb.CRLSet{Generation: max(set.GetGeneration(), seen) + 1, Crls: set.GetCrls()})
}

// AboveFloor returns the list that the next CRL has to follow: previous, which
// may be nil, with its number raised if a restore calls for that.
func AboveFloor(previous *x509.RevocationList, epoch *pb.Epoch) *x509.RevocationList {
	floor := new(big.Int).SetBytes(epoch.GetCrlFloor())
	switch {
	case epoch == nil || previous != nil && previous.Number != nil && previous.Number.Cmp(floor) >= 0:
		return previous
	case previous == nil:
		return &x509.RevocationList{Number: floor}
	}
	return &x509.RevocationList{Number: floor, ThisUpdate: previous.ThisUpdate}
}

func waiverKey(epochID, lossID string) string { return waiverPrefix + epochID + "/" + lossID }

// Waived reports whether a loss was closed with PutWaiver.
func (v *View) Waived(loss *pb.Loss) bool {
	return v.r.Get(waiverKey(v.Epoch().GetId(), LossID(loss))) != nil
}

// PutWaiver closes a loss for the current epoch, whatever the records say.
func (tx *Tx) PutWaiver(loss *pb.Loss) {
	tx.record(&pb.Record{Value: &pb.Record_Waiver{Waiver: &pb.Waiver{EpochId: tx.Epoch().GetId(), LossId: LossID(loss)}}})
}

// checkNotForgotten tells a frontend or an admin whose record a restore lost how
// to come back. It is no revocation, so a frontend goes on serving meanwhile.
func (v *View) checkNotForgotten(cert *x509.Certificate) error {
	if !slices.ContainsFunc(cert.URIs, certuri.Reserved) || v.Epoch() == nil {
		return nil
	}
	return errkind.Forbidden.Errorf("the certificate of %q is newer than the backup that the authority was restored from, so it has no role; "+
		"get a new token from `fleetpki token create`, remove only the frontend or admin directory inside --dir, and join again", cert.Subject.CommonName)
}
