package console

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

var (
	trustedStates   = []pb.State{pb.State_STATE_SIGNED, pb.State_STATE_ACCEPTED}
	withdrawnStates = []pb.State{pb.State_STATE_REVOKED, pb.State_STATE_REJECTED}
)

// card is what one name has of one kind: a request, a certificate, or the keys that claim a minion id.
type card struct {
	*pb.HostView
	Desk desk
	// place is the card's on its page.
	place int
	// Selectable gives it a tick box, and Focused the keyboard's focus.
	Selectable, Focused bool
}

// cards returns those of a page. After a decision the focus goes to the card that it was about, or else to the one that has taken its place.
func (v *view) cards(hosts []*pb.HostView, selectable bool) []*card {
	cards := make([]*card, len(hosts))
	for i, host := range hosts {
		cards[i] = &card{HostView: host, Desk: v.Desk, place: i, Selectable: selectable && v.Desk.Decides}
	}
	if v.Outcome != nil && len(cards) > 0 {
		at := v.Outcome.at
		i := slices.IndexFunc(cards, func(c *card) bool { return c.GetName() == at.name && c.GetKind() == at.kind })
		if i < 0 {
			i = max(0, min(at.place, len(cards)-1))
		}
		cards[i].Focused = true
	}
	return cards
}

// currentCards returns a card for each item, which is empty if the name holds nothing of that kind.
func (c *Console) currentCards(ctx context.Context, items []item, explain bool) ([]*card, error) {
	request := &pb.GetHostsRequest{Explain: explain}
	for _, it := range items {
		request.Targets = append(request.Targets, &pb.Target{Name: it.name, Kind: it.kind})
	}
	reply, err := c.browse.GetHosts(ctx, request)
	if err != nil {
		return nil, err
	}
	cards := make([]*card, len(items))
	for i, host := range reply.GetHosts() {
		cards[i] = &card{HostView: host, place: items[i].place}
	}
	return cards, nil
}

// Seen sums up what the admin was shown, so that a decision can be refused if a
// rival has come, or someone else has decided. Rejected keys have no say.
func (c *card) Seen() string {
	sum := sha256.New()
	fmt.Fprintf(sum, "%q %d", c.GetName(), c.GetKind())
	for _, credential := range c.Credentials() {
		if credential.GetState() != pb.State_STATE_REJECTED {
			fmt.Fprintf(sum, " %s %d", credential.Pin(), credential.GetState())
		}
	}
	return hex.EncodeToString(sum.Sum(nil))
}

// Key is the same for a name and kind, whatever that holds and wherever it stands.
func (c *card) Key() string {
	return fmt.Sprintf("%.12x", sha256.Sum256(fmt.Appendf(nil, "%q %d", c.GetName(), c.GetKind())))
}

// Item stands for the whole card.
func (c *card) Item() string { return item{c.GetKind(), c.GetName(), "", c.Seen(), c.place}.encode() }

func (c *card) Contested() bool { return slices.ContainsFunc(c.GetEntries(), (*pb.Entry).GetConflict) }

func (c *card) Credentials() []credential {
	credentials := make([]credential, len(c.GetEntries()))
	for i, entry := range c.GetEntries() {
		credentials[i] = credential{entry, c}
	}
	return credentials
}

// Main is the credential that speaks for the card in a table.
func (c *card) Main() credential {
	credentials := c.Credentials()
	return credentials[max(0, slices.IndexFunc(credentials, credential.Trusted))]
}

// Masters are the frontends that took the card's requests and keys, or saw the host last.
func (c *card) Masters() (names []string) {
	for _, e := range c.GetEntries() {
		names = append(append(names, e.GetSeenBy()...), e.GetSeenAt())
	}
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name == "" })
}

// credential is one request, certificate or key of a card.
type credential struct {
	*pb.Entry
	Card *card
}

// Pin tells it from the card's others. Two Salt keys can share a fingerprint, but not an identity.
func (c credential) Pin() string { return cmp.Or(c.GetIdentity(), c.GetFingerprint(), c.GetSerial()) }

func (c credential) Item() string {
	return item{c.GetKind(), c.GetName(), c.Pin(), c.Card.Seen(), c.Card.place}.encode()
}

// Standing is the state in a word. A certificate that has ended lets nobody in, so it is not called signed.
func (c credential) Standing() string {
	if c.GetExpired() {
		return "expired"
	}
	return word(c.GetState())
}

func (c credential) Waits() bool { return slices.Contains(rpc.WaitingStates(), c.GetState()) }

func (c credential) Trusted() bool { return slices.Contains(trustedStates, c.GetState()) }

// Focused is true of the first credential that waits on a card with the focus.
func (c credential) Focused() bool {
	i := slices.IndexFunc(c.Card.Credentials(), credential.Waits)
	return c.Card.Focused && i >= 0 && c.Card.GetEntries()[i] == c.Entry
}

// Displaces reports whether accepting this key would cut off the one that is accepted now.
func (c credential) Displaces() bool {
	return c.Waits() && c.GetKind() == pb.Kind_KIND_SALT && slices.ContainsFunc(c.Card.Credentials(), credential.Trusted)
}

// Approval is what an admin must tick before this is let in, if anything.
func (c credential) Approval() string {
	switch {
	case c.Displaces():
		return "Replace the accepted key"
	case c.Waits() && len(c.GetAltNames()) > 0:
		return "Approve the alt names"
	default:
		return ""
	}
}

// Remark is the authority's note, unless Standing or Why has it already.
func (c credential) Remark() string {
	if c.GetExpired() || c.GetState() == pb.State_STATE_REQUESTED {
		return ""
	}
	return c.GetNote()
}

// withoutSigning drops a message's advice to sign on the command line, whose place a button takes.
func withoutSigning(message string) string {
	if before, _, advised := strings.Cut(message, "`fleetpki sign"); advised && strings.Contains(before, "; ") {
		return strings.TrimPrefix(before[:strings.LastIndex(before, "; ")], "not allowed: ")
	}
	return message
}

// Why says why it waits.
func (c credential) Why() string {
	reason := c.Card.GetExplanation().GetRefusal()
	switch c.GetState() {
	case pb.State_STATE_DENIED:
		return "Another key claims this id, so only an admin can choose."
	case pb.State_STATE_REQUESTED:
		reason = cmp.Or(reason, c.GetNote())
	default:
	}
	// A name at the start would get a capital letter, and so be another.
	if reason = withoutSigning(cmp.Or(reason, "no token, rule or autosign has admitted it")); strings.HasPrefix(reason, c.GetName()+" ") {
		reason = "it" + reason[len(c.GetName()):]
	}
	return sentence(reason)
}

// Admission says who or what let a host in.
func (c credential) Admission() string {
	e := c.Card.GetExplanation()
	event, actor := e.GetAdmission().GetEvent(), display.Name(e.GetAdmission().GetActor().GetName())
	var by string
	switch {
	case event.GetAction() == pb.Action_ACTION_IMPORTED || c.GetSerialOnly():
		by = "An import, from an earlier CA or master"
	case e.GetRule() != "":
		by = "The rule " + display.Name(e.GetRule())
	case e.GetAdmission().GetActor().GetRole() == pb.Role_ROLE_ADMIN:
		by = "The admin " + actor
	case e.GetAdmission().GetActor().GetRole() == pb.Role_ROLE_USER:
		by = "The salt-api user " + actor
	default:
		by = cmp.Or(map[string]string{"token": "A token", "autosign": "Autosign", "compiler": "Its frontend"}[e.GetAdmittedBy()], "Not on record")
	}
	if detail := strings.TrimLeft(strings.TrimPrefix(event.GetDetail(), "by the rule "+e.GetRule()), ", "); detail != "" {
		by += " (" + detail + ")"
	}
	return by
}

// item is a credential, or without a pin a whole card, as a form names it.
type item struct {
	kind            pb.Kind
	name, pin, seen string
	place           int
}

// maxItems is as many cards as an open page gathers.
const maxItems = 400

// encode escapes the name, because a form's fields have their line breaks rewritten.
func (it item) encode() string {
	return url.Values{"k": {it.kind.String()}, "n": {it.name}, "p": {it.pin}, "s": {it.seen}, "i": {strconv.Itoa(it.place)}}.Encode()
}

func readItems(fields []string) (items []item, err error) {
	if len(fields) > maxItems {
		return nil, errkind.Invalid.Errorf("the console takes %d at once; select fewer", maxItems)
	}
	for _, field := range fields {
		values, err := url.ParseQuery(field)
		if err != nil || checkQuery(values) != nil {
			return nil, errkind.Invalid.Errorf("the form is damaged; reload the page")
		}
		place, _ := strconv.Atoi(values.Get("i"))
		items = append(items, item{pb.Kind(pb.Kind_value[values.Get("k")]), values.Get("n"), values.Get("p"), values.Get("s"), place})
	}
	return items, nil
}
