package console

import (
	"context"
	"net/url"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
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
