package cli

import (
	"maps"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/glob"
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
	SerialOnly  bool              `json:"serial_only,omitempty"`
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
		SerialOnly:  e.GetSerialOnly(),
		PEM:         e.GetPem(),
	}
}

// adviseOnConflict never fills in a fingerprint: only the minion knows which is its own.
func adviseOnConflict(c *cli.Context, id string) {
	notef(c, "To settle %s, run `salt-call --local key.finger` on the minion, then here:", display.Name(id))
	notef(c, "  %s", decisionLine(c, glob.Escape(id), "accept", "--fingerprint", "FINGERPRINT"))
}

// decisionLine is commandLine for a command that ends in a name, which may look like a flag.
func decisionLine(c *cli.Context, name string, words ...string) string {
	if strings.HasPrefix(name, "-") {
		words = append(words, "--")
	}
	return commandLine(c, append(words, name)...)
}

// extensionList returns each extension as NAME=VALUE, in the order of their names.
func extensionList(extensions map[string]string) string {
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(extensions)) {
		pairs = append(pairs, display.Name(name)+"="+display.Name(extensions[name]))
	}
	if len(pairs) == 0 {
		return ""
	}
	return "extensions " + strings.Join(pairs, ", ")
}
