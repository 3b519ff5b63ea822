package console

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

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
