package state

import (
	"crypto/x509"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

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
	tx.advanced = true
}

func historyTable(name string) string { return historyPrefix + name + "\x00" }

func historyKey(name string, revision uint64) string {
	return fmt.Sprintf("%s%016x", historyTable(name), revision)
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

// grantingActions are those whose serial is of a certificate that the change put on record.
var grantingActions = []pb.Action{pb.Action_ACTION_SIGNED, pb.Action_ACTION_RENEWED, pb.Action_ACTION_JOINED, pb.Action_ACTION_IMPORTED}

// maxDecoded bounds the log entries that a view keeps decoded.
const maxDecoded = 8

// History returns the events of a name in its latest changes, oldest first.
func (v *View) History(name string, changes int) []*pb.HistoryItem {
	revisions := slices.Collect(v.suffixes(historyTable(name), "", ""))
	var items []*pb.HistoryItem
	for _, text := range revisions[max(0, len(revisions)-changes):] {
		revision, _ := strconv.ParseUint(text, 16, 64)
		items = append(items, HistoryItems(revision, v.changeAt(revision), func(event *pb.Event) bool { return event.GetName() == name })...)
	}
	return items
}

// changeAt remembers the last few changes, because one may be about a thousand
// names, and a later decision on those names asks for it once for each.
func (v *View) changeAt(revision uint64) *pb.Change {
	if change := v.decoded[revision]; change != nil {
		return change
	}
	if v.decoded == nil || len(v.decoded) == maxDecoded {
		v.decoded = map[uint64]*pb.Change{}
	}
	entry, _ := store.EntryAt(v.r, revision)
	v.decoded[revision] = decode[pb.Change](v, fmt.Sprint("log entry ", revision), entry.Payload)
	return v.decoded[revision]
}

// HistoryItems returns the wanted events of a change. What an event granted is
// read from the change's records, so it is known for entries of any age.
func HistoryItems(revision uint64, change *pb.Change, wanted func(*pb.Event) bool) []*pb.HistoryItem {
	var items []*pb.HistoryItem
	granting := map[string][]*pb.HistoryItem{} // by name
	for _, event := range change.GetEvents() {
		if !wanted(event) {
			continue
		}
		item := &pb.HistoryItem{Revision: revision, Time: change.GetTime(), Actor: change.GetActor(), Event: event}
		items = append(items, item)
		if slices.Contains(grantingActions, event.GetAction()) {
			granting[event.GetName()] = append(granting[event.GetName()], item)
		}
	}
	for _, record := range change.GetRecords() {
		// A record is one or the other, so one of the names is empty.
		for _, item := range granting[record.GetHost().GetName()+record.GetIssuance().GetGrant().GetName()] {
			if serial, granted := grantedBy(record); granted != nil && fmt.Sprintf("%X", serial) == item.GetEvent().GetSerial() {
				item.Granted = granted
			}
		}
	}
	return items
}

// grantedBy describes the certificate in a record, if it has one. A host's rights
// are in its certificate, and those of a frontend or an admin in its grant.
func grantedBy(record *pb.Record) (serial []byte, granted *pb.Granted) {
	if i := record.GetIssuance(); i != nil && i.GetGrant().GetRole() != pb.Role_ROLE_AGENT {
		grant := i.GetGrant()
		return i.GetSerial(), &pb.Granted{
			AltNames: ca.SortAltNames(grant.GetAltNames()).Besides(grant.GetName()).Labelled(), NotAfter: i.GetNotAfter(),
			Patterns: grant.GetPatterns(), SaltMaster: grant.GetSaltMaster(),
		}
	}
	cert, err := x509.ParseCertificate(record.GetHost().GetCertificate())
	if err != nil {
		return nil, nil
	}
	subject := ca.SubjectOf(cert)
	return cert.SerialNumber.Bytes(), &pb.Granted{
		AltNames: subject.AltNames.Besides(subject.Name).Labelled(), Extensions: ExtensionValues(subject), NotAfter: timestamppb.New(cert.NotAfter),
	}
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
