package state

import (
	"crypto/x509"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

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
