package main

import (
	"strings"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/display"
)

// entryJSON always has its first four keys, and the rest where they fit the kind.
type entryJSON struct {
	Name        string            `json:"name"`
	Kind        string            `json:"kind"`
	State       string            `json:"state"`
	Fingerprint string            `json:"fingerprint"`
	Since       string            `json:"since,omitempty"`
	Serial      string            `json:"serial,omitempty"`
	NotBefore   string            `json:"not_before,omitempty"`
	NotAfter    string            `json:"not_after,omitempty"`
	AltNames    []string          `json:"alt_names,omitempty"`
	Extensions  map[string]string `json:"extensions,omitempty"`
	SeenBy      []string          `json:"seen_by,omitempty"`
	Source      string            `json:"source,omitempty"`
	Note        string            `json:"note,omitempty"`
	Conflict    bool              `json:"conflict,omitempty"`
	Identity    string            `json:"identity,omitempty"`
	PEM         string            `json:"pem,omitempty"`
}

func newEntryJSON(e *pb.Entry) entryJSON {
	return entryJSON{
		Name:        e.GetName(),
		Kind:        display.Word(e.GetKind()),
		State:       display.Word(e.GetState()),
		Fingerprint: e.GetFingerprint(),
		Since:       timeText(e.GetSince()),
		Serial:      e.GetSerial(),
		NotBefore:   timeText(e.GetNotBefore()),
		NotAfter:    timeText(e.GetNotAfter()),
		AltNames:    e.GetAltNames(),
		Extensions:  e.GetExtensions(),
		SeenBy:      e.GetSeenBy(),
		Source:      e.GetSource(),
		Note:        e.GetNote(),
		Conflict:    e.GetConflict(),
		Identity:    e.GetIdentity(),
		PEM:         e.GetPem(),
	}
}

// adviseOnConflict never fills in a fingerprint: only the minion knows which is its own.
func adviseOnConflict(c *cli.Context, id string) {
	words := []string{"accept", "--fingerprint", "FINGERPRINT", id}
	if strings.HasPrefix(id, "-") {
		words = append(words[:3], "--", id)
	}
	notef(c, "To settle %s, run `salt-call --local key.finger` on the minion, then here:", display.Name(id))
	notef(c, "  %s", commandLine(c, words...))
}
