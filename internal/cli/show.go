package cli

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
)

type showJSON struct {
	Name    string        `json:"name"`
	Entries []entryJSON   `json:"entries"`
	History []historyJSON `json:"history"`
}

func showCommand() *cli.Command {
	return &cli.Command{
		Name:      "show",
		Usage:     "show a host's certificate, Salt keys and history",
		ArgsUsage: "NAME",
		Description: `The history says when each thing happened, who did it, through which frontend,
and why a request was refused.

Examples:
  fleetpki show web1.example.com
  fleetpki show web1.example.com --kind puppet --pem | openssl x509 -noout -text`,
		Flags: []cli.Flag{
			kindFlag(),
			&cli.BoolFlag{Name: "pem", Usage: "print only the request, certificate or keys, in PEM; the JSON always has them"},
		},
		Action: show,
	}
}

func show(c *cli.Context) error {
	name := c.Args().First()
	if c.NArg() != 1 || name == "" {
		return cmdline.Usagef("show takes one name")
	}
	return asAdmin(c, func(admin pb.AdminServiceClient) error {
		known, err := admin.Show(c.Context, &pb.ShowRequest{Name: name, Kind: chosenKind(c)})
		history := ui.Map(known.GetHistory(), newHistoryJSON)
		switch {
		case err != nil:
			return err
		case ui.WantsJSON(c):
			return ui.JSON(c, showJSON{name, ui.Map(known.GetEntries(), newEntryJSON), history})
		case c.Bool("pem"):
			return printPEM(c, name, known.GetEntries())
		}
		ui.Printf(c, "%s\n", display.Name(name))
		if len(known.GetEntries()) == 0 {
			ui.Printf(c, "\nIt has no request, certificate or key now.\n")
		}
		for _, entry := range known.GetEntries() {
			printEntry(c, entry)
		}
		printHistory(c, history)
		if slices.ContainsFunc(known.GetEntries(), (*pb.Entry).GetConflict) {
			adviseOnConflict(c, name)
		}
		return nil
	})
}

// printPEM escapes like all other output: a Salt key is the minion's own text,
// which may have anything around its PEM block.
func printPEM(c *cli.Context, name string, entries []*pb.Entry) error {
	if entries = slices.DeleteFunc(entries, (*pb.Entry).GetSerialOnly); len(entries) == 0 {
		return errkind.NotFound.Errorf("no request, certificate or key of %q is kept; leave out --pem to see what is known of it", name)
	}
	for _, entry := range entries {
		text := strings.TrimSpace(string(textfile.Normalize([]byte(entry.GetPem()))))
		for line := range strings.SplitSeq(text, "\n") {
			ui.Printf(c, "%s\n", display.Text(strings.TrimSpace(line)))
		}
	}
	return nil
}

func entryTitle(e *pb.Entry) string {
	switch kind := e.GetKind(); {
	case kind == pb.Kind_KIND_SALT:
		return "Salt key"
	case kind == pb.Kind_KIND_FRONTEND:
		return "Frontend certificate"
	case kind == pb.Kind_KIND_ADMIN:
		return "Admin certificate"
	case e.GetState() == pb.State_STATE_REQUESTED:
		return "Puppet request"
	default:
		return "Puppet certificate"
	}
}

func printEntry(c *cli.Context, e *pb.Entry) {
	facts := ui.Facts{
		{"State", display.Word(e.GetState())},
		{"Since", timeText(e.GetSince())},
		{"Last seen", timeText(e.GetLastSeen())},
		{"Fingerprint", e.GetFingerprint()},
		{"Identity", e.GetIdentity()},
		{"Serial", e.GetSerial()},
		{"Issuer", e.GetIssuer()},
		{"Valid from", timeText(e.GetNotBefore())},
		{"Valid until", timeText(e.GetNotAfter())},
		{"Alt names", display.Names(e.GetAltNames())},
	}
	for _, name := range slices.Sorted(maps.Keys(e.GetExtensions())) {
		facts.Add("Extension", display.Name(name)+" = "+display.Name(e.GetExtensions()[name]))
	}
	facts.Add("Readiness", display.Word(e.GetReadiness()))
	if held := newHoldingJSON(e.GetHolding()); held != nil {
		facts.Add("Checked in", held.Time)
		facts.Add("Holds CAs", display.Names(held.CAs))
		facts.Add("Holds certificate", "serial "+held.Serial+", issuer "+display.Name(held.Issuer))
	}
	facts.Add("Seen by", display.Names(e.GetSeenBy()))
	facts.Add("Source", e.GetSource())
	facts.Add("Note", e.GetNote())
	if e.GetConflict() {
		facts.Add("Conflict", "another key claims this id")
	}
	ui.Printf(c, "\n%s\n%s", entryTitle(e), facts)
}

func printHistory(c *cli.Context, history []historyJSON) {
	ui.Section(c, "History", history, []string{"TIME", "KIND", "EVENT", "BY", "THROUGH", "FROM", "DETAIL"}, func(h historyJSON) []string {
		return []string{h.Time, nameCell(h.Kind), h.Action, h.Actor.label(), nameCell(h.Actor.Frontend), nameCell(h.Actor.Source), h.details()}
	})
}

// entryJSON always has its first four keys, and the rest where they fit the kind.
type entryJSON struct {
	Name        string            `json:"name"`
	Kind        string            `json:"kind"`
	State       string            `json:"state"`
	Fingerprint string            `json:"fingerprint"`
	Since       string            `json:"since,omitempty"`
	Serial      string            `json:"serial,omitempty"`
	LastSeen    string            `json:"last_seen,omitempty"`
	Issuer      string            `json:"issuer,omitempty"`
	Readiness   string            `json:"readiness,omitempty"`
	Holds       *holdingJSON      `json:"holds,omitempty"`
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

// holdingJSON is what a host last said that its ssldir has.
type holdingJSON struct {
	Time string `json:"time"`
	// CAs are those for which it has the CRL too.
	CAs    []string `json:"cas"`
	Issuer string   `json:"issuer"`
	Serial string   `json:"serial"`
}

func newHoldingJSON(h *pb.Holding) *holdingJSON {
	if h == nil {
		return nil
	}
	return &holdingJSON{timeText(h.GetTime()), ui.Map(h.GetCas(), (*pb.HeldCA).GetId), h.GetIssuerId(), fmt.Sprintf("%X", h.GetSerial())}
}

func newEntryJSON(e *pb.Entry) entryJSON {
	return entryJSON{
		Name:        e.GetName(),
		Kind:        display.Word(e.GetKind()),
		State:       display.Word(e.GetState()),
		Fingerprint: e.GetFingerprint(),
		Since:       timeText(e.GetSince()),
		Serial:      e.GetSerial(),
		LastSeen:    timeText(e.GetLastSeen()),
		Issuer:      e.GetIssuer(),
		Readiness:   display.Word(e.GetReadiness()),
		Holds:       newHoldingJSON(e.GetHolding()),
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
	ui.Notef(c, "To resolve the conflict over %s, run `salt-call --local key.finger` on the minion, then here:", display.Name(id))
	ui.Notef(c, "  %s", decisionLine(c, glob.Escape(id), "accept", "--fingerprint", "FINGERPRINT"))
}

// decisionLine is commandLine for a command that ends in a name, which may look like a flag.
func decisionLine(c *cli.Context, name string, words ...string) string {
	return commandLine(c, display.EndingIn(name, words...)...)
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

func (h historyJSON) details() string {
	return clauses(display.Text(h.Detail), cmp.Or(labelled("serial", h.Serial), h.Fingerprint), h.Granted.label())
}
