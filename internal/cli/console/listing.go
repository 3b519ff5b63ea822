package console

import (
	"context"
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"
	"unicode"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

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
