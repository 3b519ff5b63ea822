package state

import (
	"crypto/x509"
	"fmt"
	"math/big"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/certuri"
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

// Waived reports whether a loss was closed for this epoch, whatever the records say.
func (v *View) Waived(loss *pb.Loss) bool {
	return v.r.Get(waiverKey(v.Epoch().GetId(), LossID(loss))) != nil
}

// ForgottenError refuses a frontend or an admin whose certificate a restore lost.
// It is no revocation, so a frontend goes on serving meanwhile.
type ForgottenError struct {
	Certificate, Issuer *x509.Certificate
	// Undone means that the restore lost the issuer too.
	Undone bool
}

func (e *ForgottenError) Error() string { return e.Unwrap().Error() }

func (e *ForgottenError) Unwrap() error {
	cause := "is newer than the backup that the authority was restored from"
	if e.Undone {
		cause = fmt.Sprintf("comes from the CA %q, whose rotation was undone when the authority was restored from a backup", e.Issuer.Subject.CommonName)
	}
	return errkind.Forbidden.Errorf("the certificate of %q %s, so it has no role; get a new token from `fleetpki token create` (with --replace if the name is on record), "+
		"remove only the frontend or admin directory inside --dir, and join again", e.Certificate.Subject.CommonName, cause)
}

// IsUndone reports whether a CA was made in the time that the restore of an epoch lost.
func IsUndone(issuer *x509.Certificate, epoch *pb.Epoch) bool {
	made := issuer.NotBefore.Add(ca.Backdate)
	return epoch != nil && !made.Before(epoch.GetBackupTime().AsTime().Truncate(time.Second)) && made.Before(epoch.GetBegan().AsTime())
}

// checkNotForgotten is for a certificate that is not on record. ours is false if its issuer is not, either.
func (v *View) checkNotForgotten(cert, issuer *x509.Certificate, ours bool) error {
	epoch := v.Epoch()
	if epoch == nil || !slices.ContainsFunc(cert.URIs, certuri.Reserved) || !ours && !IsUndone(issuer, epoch) {
		return nil
	}
	return &ForgottenError{cert, issuer, !ours}
}
