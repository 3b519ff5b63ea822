package saltkey

import (
	"context"
	"maps"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/glob"
)

// Selector says which keys a call is about.
type Selector struct {
	// prefix starts every selected id.
	prefix   string
	patterns []string
	selects  func(id string, dir Dir) bool
}

// Match selects the ids that match any of the shell patterns. Each text may
// hold several patterns, with commas between.
func Match(texts ...string) Selector {
	patterns := strings.Split(strings.Join(texts, ","), ",")
	s := Selector{patterns: patterns, selects: func(id string, _ Dir) bool { return glob.MatchAny(patterns, id) }}
	if len(patterns) == 1 {
		s.prefix = glob.Prefix(patterns[0])
	}
	return s
}

// Exactly selects ids as they are written, each only in the directory that names it.
func Exactly(ids map[Dir][]string) Selector {
	return Selector{selects: func(id string, dir Dir) bool { return slices.Contains(ids[dir], id) }}
}

// read returns every key of each id that has a selected one, in Salt's order.
// Like Salt, it passes over ids that start with a dot.
func (s Selector) read(ctx context.Context, a Authority, request *pb.ListRequest) ([]minion, error) {
	request.Kind = pb.Kind_KIND_SALT
	if s.prefix != "" {
		request.Pattern = s.prefix + "*"
	}
	byID := map[string]minion{}
	err := a.List(ctx, request, func(entries []*pb.Entry) error {
		for _, entry := range entries {
			// A key that a restore lost comes after all others, and may have been offered again.
			if m := byID[entry.GetName()]; !request.GetWithLost() || !slices.ContainsFunc(m, func(key *pb.Entry) bool { return key.GetIdentity() == entry.GetIdentity() }) {
				byID[entry.GetName()] = append(m, entry)
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	minions := slices.DeleteFunc(slices.Collect(maps.Values(byID)), func(m minion) bool {
		return strings.HasPrefix(m.id(), ".") || !slices.ContainsFunc(m, func(key *pb.Entry) bool { return s.selects(m.id(), dirOf(key)) })
	})
	slices.SortFunc(minions, func(x, y minion) int { return compareNames(x.id(), y.id()) })
	return minions, nil
}

// narrow keeps the selected keys of a listing, and the groups that then have any.
func (s Selector) narrow(listing Listing) Listing {
	for i, group := range listing {
		listing[i].Keys = slices.DeleteFunc(group.Keys, func(key Key) bool { return !s.selects(key.Name, group.Dir) })
	}
	return listing.withoutEmpty()
}
