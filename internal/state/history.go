package state

import (
	"crypto/x509"
	"encoding/binary"
	"fmt"
	"iter"
	"slices"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

// A name that autoscaling reuses has thousands of changes, and a decision needs the last few.
// So the index of a name's history runs from the newest change to the oldest.

func historyTable(name string) string { return historyPrefix + name + "\x00" }

func historyKey(name string, revision uint64) string {
	return string(binary.BigEndian.AppendUint64([]byte(historyTable(name)), ^revision))
}

// revisions yields those of the changes with an event for a name, newest first.
func (v *View) revisions(name string) iter.Seq[uint64] {
	return func(yield func(uint64) bool) {
		for suffix := range v.suffixes(historyTable(name), "", "") {
			if len(suffix) == 8 && !yield(^binary.BigEndian.Uint64([]byte(suffix))) {
				return
			}
		}
	}
}

// RevisionsOf returns those of the changes with an event for a name in any letter case, newest first.
// It passes over the spellings that are not wanted.
func (v *View) RevisionsOf(name string, wanted func(string) bool) (revisions []uint64) {
	if name == "" {
		return nil
	}
	for _, spelling := range v.spellings(historyPrefix, "", netaddr.FoldCase(name)) {
		if wanted(spelling) {
			revisions = slices.AppendSeq(revisions, v.revisions(spelling))
		}
	}
	slices.Sort(revisions)
	slices.Reverse(revisions)
	return slices.Compact(revisions)
}

// Recent yields the events of a name, newest first. It reads no more of the log than the caller takes.
func (v *View) Recent(name string) iter.Seq[*pb.HistoryItem] {
	return func(yield func(*pb.HistoryItem) bool) {
		for revision := range v.revisions(name) {
			for _, item := range slices.Backward(HistoryItems(revision, v.changeAt(revision), func(event *pb.Event) bool { return event.GetName() == name })) {
				if !yield(item) {
					return
				}
			}
		}
	}
}

// History returns the events of a name in its latest changes, oldest first.
func (v *View) History(name string, changes int) (items []*pb.HistoryItem) {
	for item := range v.Recent(name) {
		if len(items) == 0 || items[len(items)-1].GetRevision() != item.GetRevision() {
			if changes--; changes < 0 {
				break
			}
		}
		items = append(items, item)
	}
	slices.Reverse(items)
	return items
}

// recentRecords yields the records of the changes with an event for a name, newest first. Some may be of other names.
func (v *View) recentRecords(name string) iter.Seq[*pb.Record] {
	return func(yield func(*pb.Record) bool) {
		for revision := range v.revisions(name) {
			for _, record := range slices.Backward(v.changeAt(revision).GetRecords()) {
				if !yield(record) {
					return
				}
			}
		}
	}
}

// maxDecoded bounds the log entries that a view keeps decoded.
const maxDecoded = 8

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

// grantingActions are those whose serial is of a certificate that the change put on record.
var grantingActions = []pb.Action{pb.Action_ACTION_SIGNED, pb.Action_ACTION_RENEWED, pb.Action_ACTION_JOINED, pb.Action_ACTION_IMPORTED}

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
			if serial, granted := grantedBy(record); granted != nil && FormatSerial(serial) == item.GetEvent().GetSerial() {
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
