package events

import (
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/keystore"
)

var keyActs = map[pb.Action]string{
	pb.Action_ACTION_ACCEPTED: "accept", pb.Action_ACTION_REJECTED: "reject",
	pb.Action_ACTION_REVOKED: "reject", pb.Action_ACTION_CLEANED: "delete",
}

var importActs = map[pb.State]string{pb.State_STATE_ACCEPTED: "accept", pb.State_STATE_REJECTED: "reject"}

var authActs = map[pb.State]string{pb.State_STATE_PENDING: "pend", pb.State_STATE_DENIED: "denied"}

var certActs = map[pb.Action]string{
	pb.Action_ACTION_REQUESTED: "request", pb.Action_ACTION_SIGNED: "sign", pb.Action_ACTION_RENEWED: "renew",
	pb.Action_ACTION_REJECTED: "reject", pb.Action_ACTION_REVOKED: "revoke", pb.Action_ACTION_CLEANED: "clean",
}

// eventsOf words one entry of the change log as Salt would.
func eventsOf(change *pb.Change) []Event {
	keys := keysOf(change)
	var events []Event
	for _, logged := range change.GetEvents() {
		var event Event
		switch logged.GetKind() {
		case pb.Kind_KIND_SALT:
			event = saltEvent(logged, keys[[2]string{logged.GetName(), logged.GetFingerprint()}])
		case pb.Kind_KIND_PUPPET:
			event = certEvent(logged)
		}
		if event.Tag != "" {
			event.Data["id"] = logged.GetName()
			event.Data["_stamp"] = Stamp(change.GetTime().AsTime())
			events = append(events, event)
		}
	}
	return events
}

// keysOf returns the keys as a change left them, by id and fingerprint.
func keysOf(change *pb.Change) map[[2]string]*pb.SaltKey {
	keys := map[[2]string]*pb.SaltKey{}
	for _, record := range change.GetRecords() {
		for _, key := range record.GetMinion().GetKeys() {
			keys[[2]string{record.GetMinion().GetId(), keystore.Fingerprint(key.GetText())}] = key
		}
	}
	return keys
}

func saltEvent(logged *pb.Event, key *pb.SaltKey) Event {
	act := keyActs[logged.GetAction()]
	if logged.GetAction() == pb.Action_ACTION_IMPORTED {
		act = importActs[key.GetState()]
	}
	if act != "" {
		return Event{Tag: keyTag, Data: map[string]lowstate.Value{"result": true, "act": act}}
	}
	// A known key is logged as offered again when one more master sees it.
	isNew := logged.GetAction() == pb.Action_ACTION_OFFERED && !strings.HasPrefix(logged.GetDetail(), "already ")
	if act = authActs[key.GetState()]; isNew && act != "" {
		return Event{Tag: authTag, Data: map[string]lowstate.Value{"result": act == "pend", "act": act, "pub": key.GetText()}}
	}
	return Event{}
}

func certEvent(logged *pb.Event) Event {
	act, ok := certActs[logged.GetAction()]
	if !ok {
		return Event{}
	}
	return Event{Tag: certTag, Data: map[string]lowstate.Value{"act": act, "fingerprint": logged.GetFingerprint(), "serial": logged.GetSerial()}}
}
