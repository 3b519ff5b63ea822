package state

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

func (tx *Tx) appendEntry(change *pb.Change) {
	payload, err := proto.Marshal(change)
	if err != nil {
		tx.fail(fmt.Errorf("encode a change: %w", err))
		return
	}
	head := store.Append(tx.w, payload)
	for _, event := range change.GetEvents() {
		if event.GetName() != "" {
			tx.w.Put(historyKey(event.GetName(), head.Revision), present)
		}
	}
	tx.quoteRecords(change, head.Revision, payload)
	tx.advanced = true
}

var recordsField = fieldNumber(&pb.Change{}, "records")

// quoteRecords points the store to the bulky records in an entry's payload, so that it need not hold a certificate or a key twice.
func (tx *Tx) quoteRecords(change *pb.Change, revision uint64, payload []byte) {
	rest := payload
	for _, record := range change.GetRecords() {
		var encoded []byte
		encoded, rest, _ = nextField(rest, recordsField)
		var key string
		switch r := record.GetValue().(type) {
		case *pb.Record_Host:
			key = hostPrefix + r.Host.GetName()
		case *pb.Record_Minion:
			key = minionPrefix + r.Minion.GetId()
		default:
			continue
		}
		// A record is a header and then the stored value, unless the change wrote that key again.
		if value := tx.r.Get(key); value != nil && bytes.HasSuffix(encoded, value) {
			store.QuoteLog(tx.w, key, revision, len(payload)-len(rest)-len(value))
		}
	}
}

// Entries returns the log after a revision, stopping once it has maxBytes.
func (v *View) Entries(after uint64, maxBytes int) []*pb.LogEntry {
	var entries []*pb.LogEntry
	for entry := range store.Entries(v.r, after) {
		entries = append(entries, &pb.LogEntry{Revision: entry.Revision, Hash: slices.Clone(entry.Hash), Change: slices.Clone(entry.Payload)})
		if maxBytes -= len(entry.Payload); maxBytes <= 0 {
			break
		}
	}
	if len(entries) == 0 && after < v.Head().Revision {
		v.fail(fmt.Errorf("%w: the log lacks entry %d", ErrDamaged, after+1))
	}
	return entries
}

// Passed reports whether the log goes through a position.
func (v *View) Passed(p store.Position) bool {
	entry, _ := store.EntryAt(v.r, p.Revision)
	return entry.Equal(p)
}

// ExtensionValues returns a subject's Puppet extensions by name, as text that a message can hold.
func ExtensionValues(subject ca.Subject) map[string]string {
	if len(subject.Extensions) == 0 {
		return nil
	}
	values := map[string]string{}
	for _, extension := range subject.Extensions {
		values[extension.Name()] = strings.ToValidUTF8(extension.Value, "?")
	}
	return values
}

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
