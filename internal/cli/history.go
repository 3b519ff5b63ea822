package cli

import (
	"cmp"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
)

type historyJSON struct {
	Time   string `json:"time"`
	Action string `json:"action"`
	Kind   string `json:"kind"`
	// Revision is absent for a refusal, which is not in the log.
	Revision    uint64       `json:"revision,omitempty"`
	Actor       actorJSON    `json:"actor"`
	Fingerprint string       `json:"fingerprint,omitempty"`
	Serial      string       `json:"serial,omitempty"`
	Detail      string       `json:"detail,omitempty"`
	Granted     *grantedJSON `json:"granted,omitempty"`
}

type grantedJSON struct {
	NotAfter   string            `json:"not_after"`
	AltNames   []string          `json:"alt_names,omitempty"`
	Extensions map[string]string `json:"extensions,omitempty"`
	Patterns   []string          `json:"patterns,omitempty"`
	SaltMaster bool              `json:"salt_master,omitempty"`
}

type actorJSON struct {
	Role     string `json:"role,omitempty"`
	Name     string `json:"name,omitempty"`
	Source   string `json:"source,omitempty"`
	Frontend string `json:"frontend,omitempty"`
}

func newHistoryJSON(item *pb.HistoryItem) historyJSON {
	actor, event := item.GetActor(), item.GetEvent()
	return historyJSON{
		Time:        timeText(item.GetTime()),
		Action:      display.Word(event.GetAction()),
		Kind:        display.Word(event.GetKind()),
		Revision:    item.GetRevision(),
		Actor:       actorJSON{display.Word(actor.GetRole()), actor.GetName(), actor.GetSource(), actor.GetFrontend()},
		Fingerprint: event.GetFingerprint(),
		Serial:      event.GetSerial(),
		Detail:      event.GetDetail(),
		Granted:     newGrantedJSON(item.GetGranted()),
	}
}

func newGrantedJSON(g *pb.Granted) *grantedJSON {
	if g == nil {
		return nil
	}
	return &grantedJSON{timeText(g.GetNotAfter()), g.GetAltNames(), g.GetExtensions(), g.GetPatterns(), g.GetSaltMaster()}
}

func (g *grantedJSON) label() string {
	if g == nil {
		return ""
	}
	var master string
	if g.SaltMaster {
		master = "may have a Salt master's key signed"
	}
	return clauses("valid until "+g.NotAfter, labelled("alt names", g.AltNames...), extensionList(g.Extensions), labelled("limited to", g.Patterns...), master)
}

func (a actorJSON) label() string {
	if a.Role != "" && a.Name != "" {
		return a.Role + ":" + nameCell(a.Name)
	}
	return nameCell(cmp.Or(a.Name, a.Role))
}

func (h historyJSON) subject() string { return cmp.Or(labelled("serial", h.Serial), h.Fingerprint) }
