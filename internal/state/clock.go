package state

import (
	"time"

	"github.com/fleetpki/fleetpki/ca"
)

// Leap is a step forward of an authority's clock that nobody saw pass, as over a
// holiday for which it was off. It may have been an error, so for a while the true
// time is only known to lie between the clock and Lead before it.
type Leap struct {
	Lead time.Duration
	// Until is when, by that clock, the doubt ends.
	Until time.Time
}

// LeadAt returns how far the clock may be ahead when it shows now.
func (l Leap) LeadAt(now time.Time) time.Duration {
	if now.Before(l.Until) {
		return l.Lead
	}
	return 0
}

// Leap returns the last one that an authority stored.
func (v *View) Leap() Leap {
	//nolint:gosec // Both were stored from signed numbers.
	return Leap{time.Duration(v.number(leapPrefix + "lead")), time.Unix(int64(v.number(leapPrefix+"until")), 0)}
}

// PutLeap stores a leap, outside the log.
func (tx *Tx) PutLeap(l Leap) {
	tx.putNumber(leapPrefix+"lead", uint64(max(l.Lead, 0)))
	tx.putNumber(leapPrefix+"until", uint64(max(l.Until.Unix(), 0)))
}

// SetLead says how far Now may be ahead of the true time.
func (tx *Tx) SetLead(lead time.Duration) { tx.lead = lead }

// Earliest returns the time that has surely come. What is to be withdrawn counts as ended only by this time.
func (tx *Tx) Earliest() time.Time { return tx.now.Add(-tx.lead) }

// LoggedTime returns the time that the log has reached. A restore by a clock
// that was behind does not take it back before the backup.
func (v *View) LoggedTime() time.Time {
	last := v.HeadTime()
	if epoch := v.Epoch(); epoch.GetBegan().AsTime().Equal(last) && epoch.GetBackupTime().AsTime().After(last) {
		return epoch.GetBackupTime().AsTime()
	}
	return last
}

// MaxQuiet is the longest that a running authority leaves its CRL as it is, with some days to spare.
// A clock that is further past the last CRL, and the last change, is not believed by itself.
const MaxQuiet = 35 * 24 * time.Hour

// Dated returns the date of the CRL of the CA that signs.
func (t *Trust) Dated() time.Time { return t.Lists[ca.IssuerID(t.Issuers[0])].ThisUpdate }
