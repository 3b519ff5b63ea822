package console

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"
	"unicode"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

type waitingPage struct {
	Listing listing
	Cards   []*card
}

func (c *Console) waiting(ctx context.Context, query url.Values, v *view) error {
	l, err := c.list(ctx, query, "waiting")
	if err != nil {
		return err
	}
	cards := c.cards(l.Entries)
	for i, card := range cards {
		// The listing leaves out a rival that is accepted.
		if card.Contested() {
			if cards[i], err = c.currentCard(ctx, card.Name, card.Kind); err != nil {
				return err
			}
		}
		cards[i].From = placeOf(query)
	}
	v.Title, v.Content = "Waiting", waitingPage{l, cards}
	return nil
}

// currentCard is empty if the name has nothing of that kind.
func (c *Console) currentCard(ctx context.Context, name string, kind pb.Kind) (*card, error) {
	if !slices.Contains(hostKinds, kind) {
		return nil, errkind.Invalid.Errorf("the console decides on Puppet and Salt hosts only; use the command line for other kinds")
	}
	known, err := c.admin.Show(ctx, &pb.ShowRequest{Name: name, Kind: kind})
	if err != nil && errkind.Of(err) != errkind.NotFound {
		return nil, err
	}
	return &card{Name: name, Kind: kind, FormToken: c.session.formToken, entries: known.GetEntries()}, nil
}

func kindOf(query url.Values) pb.Kind { return pb.Kind(pb.Kind_value[query.Get("kind")]) }

type hostPage struct {
	Cards   []*card
	History []*pb.HistoryItem
}

func (c *Console) host(ctx context.Context, query url.Values, v *view) error {
	known, err := c.admin.Show(ctx, &pb.ShowRequest{Name: query.Get("name")})
	slices.Reverse(known.GetHistory())
	v.Title, v.Content = display.Name(query.Get("name")), hostPage{c.cards(known.GetEntries()), known.GetHistory()}
	return err
}

func (c *Console) confirmRevocation(ctx context.Context, query url.Values, v *view) error {
	card, err := c.currentCard(ctx, query.Get("name"), kindOf(query))
	if err != nil {
		return err
	}
	credential, found := card.find(query.Get("pin"))
	if !found || !credential.Trusted() {
		return errkind.NotFound.Errorf("%s no longer holds that certificate or key; look at the host again", display.Name(card.Name))
	}
	v.Title, v.Content = "Revoke "+display.Name(card.Name), credential
	return nil
}

const (
	namesPerPage = 50
	expiringSoon = 30 * 24 * time.Hour
)

var (
	hostKinds     = []pb.Kind{pb.Kind_KIND_PUPPET, pb.Kind_KIND_SALT}
	waitingStates = []pb.State{pb.State_STATE_REQUESTED, pb.State_STATE_PENDING, pb.State_STATE_DENIED}
	statesShown   = map[string][]pb.State{
		"waiting":   waitingStates,
		"trusted":   {pb.State_STATE_SIGNED, pb.State_STATE_ACCEPTED},
		"withdrawn": {pb.State_STATE_REVOKED, pb.State_STATE_REJECTED},
	}
)

// listing is one page of hosts, by name and then by kind.
type listing struct {
	Search, Show string
	Entries      []*pb.Entry
	// First and Next are the addresses of those pages, unless this is the first or last.
	First, Next string
}

// place is where an admin is in a listing, and comes back to after a decision.
type place struct{ Search, After string }

func placeOf(query url.Values) place { return place{query.Get("q"), query.Get("after")} }

// list asks each kind for one name more than a page, which tells whether another follows.
func (c *Console) list(ctx context.Context, query url.Values, show string) (listing, error) {
	l := listing{Search: strings.TrimSpace(query.Get("q")), Show: show}
	byName := map[string][]*pb.Entry{}
	for _, kind := range hostKinds {
		request := &pb.ListRequest{Kind: kind, Pattern: patternOf(l.Search), States: statesShown[show], After: query.Get("after"), Limit: namesPerPage + 1}
		if show == "expiring" {
			request.ExpiresBefore = timestamppb.New(time.Now().Add(expiringSoon))
		}
		stream, err := c.admin.List(ctx, request)
		if err != nil {
			return l, err
		}
		if err := rpc.EachPage(stream, func(page *pb.ListResponse) error {
			for _, entry := range page.GetEntries() {
				byName[entry.GetName()] = append(byName[entry.GetName()], entry)
			}
			return nil
		}); err != nil {
			return l, err
		}
	}
	pageAfter := func(name string) string {
		return "?" + url.Values{"q": {l.Search}, "show": {show}, "after": {name}}.Encode()
	}
	names := slices.Sorted(maps.Keys(byName))
	if len(names) > namesPerPage {
		names, l.Next = names[:namesPerPage], pageAfter(names[namesPerPage-1])
	}
	if query.Get("after") != "" {
		l.First = pageAfter("")
	}
	for _, name := range names {
		l.Entries = append(l.Entries, byName[name]...)
	}
	return l, nil
}

// patternOf leaves a glob as it is. Other text matches anywhere in a name, in either case.
func patternOf(search string) string {
	if search == "" || glob.IsPattern(search) {
		return search
	}
	var pattern strings.Builder
	for _, r := range search {
		if lower, upper := unicode.ToLower(r), unicode.ToUpper(r); lower != upper {
			pattern.WriteString("[" + string(lower) + string(upper) + "]")
		} else {
			pattern.WriteRune(r)
		}
	}
	return "*" + pattern.String() + "*"
}

func (c *Console) hosts(ctx context.Context, query url.Values, v *view) error {
	l, err := c.list(ctx, query, query.Get("show"))
	v.Title, v.Content = "Hosts", l
	return err
}

// card is what one name has of one kind: a request, a certificate, or the keys that claim a minion id.
type card struct {
	Name      string
	Kind      pb.Kind
	FormToken string
	// From is the page of what waits that shows the card, if one does.
	From    place
	entries []*pb.Entry
}

// cards groups entries that come by name and then by kind.
func (c *Console) cards(entries []*pb.Entry) []*card {
	var cards []*card
	for i, entry := range entries {
		if i == 0 || entry.GetName() != entries[i-1].GetName() || entry.GetKind() != entries[i-1].GetKind() {
			cards = append(cards, &card{Name: entry.GetName(), Kind: entry.GetKind(), FormToken: c.session.formToken})
		}
		last := cards[len(cards)-1]
		last.entries = append(last.entries, entry)
	}
	return cards
}

// Seen sums up what the admin was shown, so that a decision can be refused if a
// rival has come, or someone else has decided. Rejected keys have no say.
func (c *card) Seen() string {
	sum := sha256.New()
	fmt.Fprintf(sum, "%q %d", c.Name, c.Kind)
	for _, credential := range c.Credentials() {
		if credential.GetState() != pb.State_STATE_REJECTED {
			fmt.Fprintf(sum, " %s %d", credential.Pin(), credential.GetState())
		}
	}
	return hex.EncodeToString(sum.Sum(nil))
}

func (c *card) Contested() bool { return slices.ContainsFunc(c.entries, (*pb.Entry).GetConflict) }

func (c *card) Credentials() []credential {
	credentials := make([]credential, len(c.entries))
	for i, entry := range c.entries {
		credentials[i] = credential{entry, c}
	}
	return credentials
}

func (c *card) find(pin string) (credential, bool) {
	for _, credential := range c.Credentials() {
		if credential.Pin() == pin {
			return credential, true
		}
	}
	return credential{}, false
}

// credential is one request, certificate or key of a card.
type credential struct {
	*pb.Entry
	Card *card
}

// Pin is what a decision names. Two Salt keys can share a fingerprint, but not an identity.
func (c credential) Pin() string { return cmp.Or(c.GetIdentity(), c.GetFingerprint()) }

// Remark is the authority's note without its advice for the command line, whose place a tick box takes.
func (c credential) Remark() string {
	remark, _, advised := strings.Cut(c.GetNote(), "; if that is right, run `fleetpki sign --allow-alt-names")
	if advised {
		return strings.TrimPrefix(remark, "not allowed: ")
	}
	return remark
}

func (c credential) Waits() bool { return slices.Contains(waitingStates, c.GetState()) }

func (c credential) Trusted() bool { return slices.Contains(statesShown["trusted"], c.GetState()) }

// Displaces reports whether accepting this key would cut off the one that is accepted now.
func (c credential) Displaces() bool {
	return c.Waits() && slices.ContainsFunc(c.Card.Credentials(), credential.Trusted)
}
