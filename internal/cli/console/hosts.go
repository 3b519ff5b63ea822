package console

import (
	"cmp"
	"context"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

const hostsPerPage = 50

// listing is one page of hosts.
type listing struct {
	*pb.FindHostsResponse
	Cards []*card
	Query url.Values
	// Here is the page's address.
	Here string
}

func (c *Console) list(ctx context.Context, query url.Values, v *view, request *pb.FindHostsRequest) (listing, error) {
	page, err := strconv.ParseUint(cmp.Or(query.Get("page"), "1"), 10, 32)
	if err != nil || page == 0 {
		return listing{}, errkind.Invalid.Errorf("pages are numbered from 1")
	}
	request.Search, request.Page, request.PageSize = strings.TrimSpace(query.Get("q")), uint32(page-1), hostsPerPage
	reply, err := c.browse.FindHosts(ctx, request)
	return listing{reply, v.cards(reply.GetHosts(), true), query, v.Desk.Here}, err
}

func (l listing) Number() uint64 { return uint64(l.GetPage()) + 1 }

func (l listing) Pages() uint64 { return max(1, (l.GetTotal()+hostsPerPage-1)/hostsPerPage) }

// Step returns the address of the page so many further on, if there is one.
func (l listing) Step(by int64) string {
	if n := int64(l.GetPage()) + 1 + by; n >= 1 && uint64(n) <= l.Pages() {
		return with(l.Here, "page", strconv.FormatInt(n, 10))
	}
	return ""
}

type waitingPage struct {
	listing
	// InAll counts the requests and keys that wait, whatever the search.
	InAll uint64
}

func (c *Console) waiting(ctx context.Context, query url.Values, v *view) error {
	l, err := c.list(ctx, query, v, &pb.FindHostsRequest{States: rpc.WaitingStates(), Explain: true})
	all := l.FindHostsResponse
	if err == nil && query.Get("q") != "" {
		all, err = c.browse.FindHosts(ctx, &pb.FindHostsRequest{States: rpc.WaitingStates(), PageSize: 1})
	}
	v.Title, v.Content = "Waiting", waitingPage{l, all.GetWaiting()}
	return err
}

// choice is one value of a filter, with what it asks of the authority.
type choice struct {
	Value, Label string
	apply        func(*pb.FindHostsRequest)
}

// filter is a key in the address of the page of hosts, and the list that sets it.
type filter struct {
	Key, Label string
	Choices    []choice
	// other reads a value that is not among the choices. Its apply is nil if that is none.
	other func(value string) choice
	// Chosen is the value in the address.
	Chosen string
}

func inStates(value, label string, expired *bool, states ...pb.State) choice {
	return choice{value, label, func(r *pb.FindHostsRequest) { r.States, r.Expired = states, expired }}
}

func sortedBy(value, label string, order pb.Order) []choice {
	return []choice{
		{value, label + " ↑", func(r *pb.FindHostsRequest) { r.Order = order }},
		{"-" + value, label + " ↓", func(r *pb.FindHostsRequest) { r.Order, r.Descending = order, true }},
	}
}

// ending reads a duration from now, a month, or "from-" and a month.
func ending(now time.Time, value string) choice {
	if d, err := display.ParseDuration(value); err == nil {
		return choice{value, "Within " + value + ", or ended", func(r *pb.FindHostsRequest) { r.EndsBefore = timestamppb.New(now.Add(d)) }}
	}
	text, onwards := strings.CutPrefix(value, "from-")
	month, err := time.Parse("2006-01", text)
	if err != nil {
		return choice{}
	}
	label := map[bool]string{false: "In ", true: "From "}[onwards] + month.Format("January 2006")
	return choice{value, label, func(r *pb.FindHostsRequest) {
		// As in the chart, a month has only what has yet to end.
		if r.EndsFrom, r.Expired = timestamppb.New(month), cmp.Or(r.Expired, new(false)); !onwards {
			r.EndsBefore = timestamppb.New(month.AddDate(0, 1, 0))
		}
	}}
}

// sighted reads a duration, or "not-" and a duration.
func sighted(now time.Time, value string) choice {
	text, not := strings.CutPrefix(value, "not-")
	d, err := display.ParseDuration(text)
	switch {
	case value == "never":
		return choice{value, "Never", func(r *pb.FindHostsRequest) { r.SeenBefore = timestamppb.New(time.Unix(1, 0)) }}
	case err != nil:
		return choice{}
	case not:
		return choice{value, "Not within " + text, func(r *pb.FindHostsRequest) { r.SeenBefore = timestamppb.New(now.Add(-d)) }}
	default:
		return choice{value, "Within " + text, func(r *pb.FindHostsRequest) { r.SeenFrom = timestamppb.New(now.Add(-d)) }}
	}
}

func (f fleet) filters() []*filter {
	now := f.GetTime().AsTime()
	offering := func(key, label string, read func(string) choice, values ...string) *filter {
		made := &filter{Key: key, Label: label, other: read}
		for _, value := range values {
			made.Choices = append(made.Choices, read(value))
		}
		return made
	}
	var issuers, masters []string
	for _, issuer := range f.GetIssuers() {
		issuers = append(issuers, issuer.GetId())
	}
	for _, frontend := range f.GetFrontends() {
		masters = append(masters, frontend.GetName())
	}
	return []*filter{
		{Key: "show", Label: "State", Choices: []choice{
			inStates("waiting", "Waiting", nil, rpc.WaitingStates()...),
			inStates("trusted", "Signed or accepted", new(false), trustedStates...),
			inStates("expired", "Expired", new(true)),
			inStates("withdrawn", "Revoked or rejected", nil, withdrawnStates...),
			{"lagging", "Rotation: lagging", func(r *pb.FindHostsRequest) { r.Readiness = []pb.Readiness{pb.Readiness_READINESS_LAGGING} }},
			{"unknown", "Rotation: unknown", func(r *pb.FindHostsRequest) { r.Readiness = []pb.Readiness{pb.Readiness_READINESS_UNKNOWN} }},
			{"unmoved", "Rotation: yet to move", func(r *pb.FindHostsRequest) { r.Unmoved = true }},
		}},
		{Key: "kind", Label: "Kind", Choices: []choice{
			{"puppet", "Puppet", func(r *pb.FindHostsRequest) { r.Kind = pb.Kind_KIND_PUPPET }},
			{"salt", "Salt", func(r *pb.FindHostsRequest) { r.Kind = pb.Kind_KIND_SALT }},
		}},
		offering("ends", "Expires", func(value string) choice { return ending(now, value) }, "7d", "30d", "90d", "1y"),
		offering("seen", "Last seen", func(value string) choice { return sighted(now, value) }, "1h", "1d", "7d", "not-1d", "not-7d", "not-30d", "never"),
		offering("issuer", "Issuer", func(id string) choice {
			return choice{id, f.IssuerName(id), func(r *pb.FindHostsRequest) { r.Issuer = id }}
		}, issuers...),
		offering("master", "Master", func(name string) choice {
			return choice{name, name, func(r *pb.FindHostsRequest) { r.Master = name }}
		}, masters...),
		{Key: "sort", Label: "Sort by", Choices: slices.Concat(
			sortedBy("name", "Name", pb.Order_ORDER_UNSPECIFIED), sortedBy("state", "State", pb.Order_ORDER_STATE), sortedBy("ends", "Expires", pb.Order_ORDER_END),
			sortedBy("seen", "Last seen", pb.Order_ORDER_LAST_SEEN), sortedBy("issuer", "Issuer", pb.Order_ORDER_ISSUER), sortedBy("master", "Master", pb.Order_ORDER_MASTER),
			sortedBy("fact", "Fact", pb.Order_ORDER_FACT),
		)},
	}
}

// choose applies the value in an address. It refuses one that it does not know, which would otherwise show more hosts than were asked for.
func (f *filter) choose(query url.Values, r *pb.FindHostsRequest) error {
	if f.Chosen = query.Get(f.Key); f.Chosen == "" {
		return nil
	}
	i := slices.IndexFunc(f.Choices, func(c choice) bool { return c.Value == f.Chosen })
	if i < 0 && f.other != nil {
		i, f.Choices = len(f.Choices), append(f.Choices, f.other(f.Chosen))
	}
	if i < 0 || f.Choices[i].apply == nil {
		return errkind.Invalid.Errorf("%s cannot be %q; choose from the list on the page of hosts", f.Key, f.Chosen)
	}
	f.Choices[i].apply(r)
	return nil
}

type hostsPage struct {
	listing
	Filters []*filter
	// Fact is the name of the trusted fact that was asked for, which has a column then.
	Fact string
}

func (c *Console) hosts(ctx context.Context, query url.Values, v *view) (err error) {
	request, page := &pb.FindHostsRequest{}, hostsPage{Filters: v.Fleet.filters()}
	for _, f := range page.Filters {
		if err := f.choose(query, request); err != nil {
			return err
		}
	}
	name, value, _ := strings.Cut(query.Get("fact"), "=")
	if page.Fact = strings.TrimSpace(name); page.Fact == "" && (value != "" || request.GetOrder() == pb.Order_ORDER_FACT) {
		return errkind.Invalid.Errorf("that needs the name of a trusted fact, such as pp_role; go back, and write one under Fact")
	}
	// A certificate's facts go by their short names, where they have one.
	if extension, _ := ca.NewExtension(page.Fact, ""); extension.OID != nil {
		page.Fact = extension.Name()
	}
	request.Fact, request.FactValue = page.Fact, strings.TrimSpace(value)
	page.listing, err = c.list(ctx, query, v, request)
	v.Title, v.Content = "Hosts", page
	return err
}

// column is a heading that sorts.
type column struct{ Label, Link, Sort string }

// Column returns the heading whose link sorts by a key, or turns that order round.
func (p hostsPage) Column(key, label string) column {
	now := cmp.Or(p.Query.Get("sort"), "name")
	c := column{label, with(p.Here, "sort", key, "page", ""), map[string]string{key: "ascending", "-" + key: "descending"}[now]}
	if now == key {
		c.Link = with(c.Link, "sort", "-"+key)
	}
	return c
}

type hostPage struct {
	Cards   []*card
	History []*pb.HistoryItem
	// Revoked is the latest revocation that still stands, and Progress says where that is in force.
	Revoked  *pb.HistoryItem
	Progress *progress
}

func (c *Console) host(ctx context.Context, query url.Values, v *view) error {
	name := query.Get("name")
	known, err := c.admin.Show(ctx, &pb.ShowRequest{Name: name})
	if err != nil {
		return err
	}
	held, err := c.browse.GetHosts(ctx, &pb.GetHostsRequest{Explain: true, Targets: []*pb.Target{{Name: name, Kind: pb.Kind_KIND_PUPPET}, {Name: name, Kind: pb.Kind_KIND_SALT}}})
	page := hostPage{History: known.GetHistory()}
	slices.Reverse(page.History)
	page.Cards = v.cards(slices.DeleteFunc(held.GetHosts(), func(h *pb.HostView) bool { return len(h.GetEntries()) == 0 }), false)
	var kinds []pb.Kind
	for _, item := range page.History {
		if event := item.GetEvent(); withdraws(item) && !slices.ContainsFunc(page.Cards, func(c *card) bool { return c.GetKind() == event.GetKind() && c.Main().Trusted() }) {
			page.Revoked, kinds = cmp.Or(page.Revoked, item), append(kinds, event.GetKind())
		}
	}
	if page.Revoked != nil {
		page.Progress = c.progress(ctx, v, &pb.AwaitRequest{Revision: page.Revoked.GetRevision(), Enforcement: rpc.EnforcementOf(kinds...)})
	}
	v.Title, v.Content = display.Name(name), page
	return err
}

func withdraws(item *pb.HistoryItem) bool {
	return item.GetEvent().GetAction() == pb.Action_ACTION_REVOKED || item.GetEvent().GetAction() == pb.Action_ACTION_CLEANED
}
