package catalog

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sort"
	"strings"
	"time"
	"unique"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/glob"
)

// MaxPage is the most hosts that one page has.
const MaxPage = 200

// Reader is somebody who reads the catalog at some time.
type Reader struct {
	// Patterns, unless empty, limit the names that it sees.
	Patterns []string
	Now      time.Time
}

// filter is a request's conditions, in the form that is quickest to try on every row.
type filter struct {
	states, readiness    uint16
	kind                 uint8
	unmoved              bool
	expired              *bool
	endsFrom, endsBefore int64
	seenFrom, seenBefore int64
	now                  int64
	search, covers       func(string) bool
	issuer, master, fact member
	// The sketches of a row that fits have these at least.
	parts   nameSketch
	members memberSketch
	// Neighbours tend to have the same traits, so it remembers its answer for the last.
	last       unique.Handle[traits]
	lastFitted bool
}

// member is a text that a set must have. Neighbours tend to have the same set, so it remembers its last answer.
type member struct {
	text string
	last unique.Handle[string]
	was  bool
}

func memberOf(text, end string) member {
	if text == "" {
		return member{}
	}
	return member{text: separator + text + end}
}

func (m *member) in(set unique.Handle[string]) bool {
	if m.text != "" && set != m.last {
		m.last, m.was = set, strings.Contains(set.Value(), m.text)
	}
	return m.text == "" || m.was
}

func seconds(t *timestamppb.Timestamp, absent int64) int64 {
	if t == nil {
		return absent
	}
	return t.GetSeconds()
}

func (reader Reader) filter(r *pb.FindHostsRequest) *filter {
	f := &filter{
		states: cmp.Or(maskOf(r.GetStates()...), math.MaxUint16), readiness: cmp.Or(maskOf(r.GetReadiness()...), math.MaxUint16), kind: uint8(r.GetKind()), //nolint:gosec // Another kind matches nothing.
		endsFrom: seconds(r.GetEndsFrom(), math.MinInt64), endsBefore: seconds(r.GetEndsBefore(), never),
		seenFrom: seconds(r.GetSeenFrom(), math.MinInt64), seenBefore: seconds(r.GetSeenBefore(), never), now: reader.Now.Unix(),
		issuer: memberOf(r.GetIssuer(), separator), master: memberOf(r.GetMaster(), separator), fact: memberOf(r.GetFact(), "="),
	}
	if f.unmoved = r.GetUnmoved(); r != nil {
		f.expired = r.Expired
	}
	if r.GetEndsFrom() != nil || r.GetEndsBefore() != nil {
		f.states &= signed
	}
	if r.GetFactValue() != "" {
		f.fact = memberOf(r.GetFact(), "="+r.GetFactValue()+separator)
		f.members.add(r.GetFact() + "=" + r.GetFactValue())
	}
	f.members.add(r.GetIssuer(), r.GetMaster(), r.GetFact())
	if f.parts.addSearch(r.GetSearch()); r.GetSearch() != "" {
		f.search = glob.Searcher(r.GetSearch())
	}
	if len(reader.Patterns) > 0 {
		f.covers = glob.Matcher(reader.Patterns...)
	}
	return f
}

func (f *filter) fits(r *row) bool {
	if !r.parts.covers(&f.parts) || r.end < f.endsFrom || r.end >= f.endsBefore && f.endsBefore != never ||
		r.seen < f.seenFrom || r.seen >= f.seenBefore || f.expired != nil && *f.expired != (r.end < f.now) {
		return false
	}
	if r.shared != f.last {
		f.last, f.lastFitted = r.shared, f.fitsTraits(r.shared.Value())
	}
	return f.lastFitted && (f.now <= r.end || !r.shared.Value().serialOnly) &&
		(f.search == nil || f.search(r.folded())) && (f.covers == nil || f.covers(r.name()))
}

func (f *filter) fitsTraits(t traits) bool {
	return t.members.covers(f.members) && t.states&f.states != 0 && 1<<t.readiness&f.readiness != 0 && (f.kind == 0 || t.kind == f.kind) && (t.unmoved || !f.unmoved) &&
		f.issuer.in(t.issuers) && f.master.in(t.masters) && f.fact.in(t.facts)
}

// Find returns a page of the hosts that match, with only their names and kinds.
func (c *Catalog) Find(ctx context.Context, reader Reader, r *pb.FindHostsRequest) (*pb.FindHostsResponse, error) {
	reply, f := &pb.FindHostsResponse{}, reader.filter(r)
	by := ordering{by: r.GetOrder()}
	if by.by == pb.Order_ORDER_FACT {
		by.fact = r.GetFact()
	}
	return reply, c.await(ctx, func(t *table) {
		matches := make([]uint64, len(t.marks)/64+1)
		for i := range t.all {
			if r := t.row(i); f.fits(r) {
				matches[i/64] |= 1 << (i % 64)
				reply.Total++
				reply.Waiting += uint64(r.shared.Value().waiting)
			}
		}
		size := uint64(min(cmp.Or(r.GetPageSize(), MaxPage), MaxPage))
		page := min(uint64(r.GetPage()), (max(reply.GetTotal(), 1)-1)/size)
		reply.Page, reply.SightingsAsOf = uint32(page), timestamppb.New(t.readAt) //nolint:gosec // It is no more than was asked for.

		if reply.GetTotal() == 0 {
			return
		}
		// Backwards too, those without the value come last.
		order, skip := t.order(by), page*size
		valued := sort.Search(len(order), func(i int) bool { return by.number(t.row(order[i])) == never })
		for place := range order {
			if r.GetDescending() && place < valued {
				place = valued - 1 - place
			}
			switch i := order[place]; {
			case matches[i/64]&(1<<(i%64)) == 0:
			case skip > 0:
				skip--
			default:
				reply.Hosts = append(reply.Hosts, &pb.HostView{Name: t.row(i).name(), Kind: pb.Kind(t.row(i).shared.Value().kind)})
				if uint64(len(reply.GetHosts())) == min(size, reply.GetTotal()-page*size) {
					return
				}
			}
		}
	})
}

// Span is when the certificate of a signed host is valid.
type Span struct {
	Name       string
	Start, End time.Time
}

// Irregular returns the signed hosts whose certificates end before a time or have yet to begin, by name.
// It fails with ErrUnread if nobody browses, and starts no reading.
func (c *Catalog) Irregular(ctx context.Context, reader Reader, before time.Time) (spans []Span, err error) {
	f, limit := reader.filter(nil), before.Unix()
	err = c.with(ctx, func(t *table) {
		if t.latestStart >= f.now {
			limit = never - 1
		}
		for _, i := range t.ending(math.MinInt64, limit+1) {
			if r := t.row(i); (r.end <= before.Unix() || r.start >= f.now) && r.isSignedHost() && f.fits(r) {
				spans = append(spans, Span{r.name(), time.Unix(r.start, 0), time.Unix(r.end, 0)})
			}
		}
	})
	slices.SortFunc(spans, func(x, y Span) int { return strings.Compare(x.Name, y.Name) })
	return spans, err
}

// CRLEnd returns the Unix time at which the first of a host's CRLs ends, or zero if it has not said which it holds.
func CRLEnd(holding *pb.Holding) int64 {
	if holding == nil {
		return 0
	}
	end := int64(never)
	for _, held := range holding.GetCas() {
		if at := held.GetCrlNextUpdate().GetSeconds(); at > 0 {
			end = min(end, at)
		}
	}
	return end
}

// EachCRLEnd visits each signed host with its [CRLEnd], by name. It fails as Irregular does.
func (c *Catalog) EachCRLEnd(ctx context.Context, reader Reader, visit func(name string, crlEnd int64)) error {
	f := reader.filter(nil)
	return c.with(ctx, func(t *table) {
		for _, i := range t.order(ordering{}) {
			if r := t.row(i); r.isSignedHost() && (f.covers == nil || f.covers(r.name())) {
				visit(r.name(), r.shared.Value().crlEnd)
			}
		}
	})
}

// CountExpiries counts the signed hosts by the month in which their certificates end.
func (c *Catalog) CountExpiries(ctx context.Context, reader Reader) (*pb.CountExpiriesResponse, error) {
	reply, f := &pb.CountExpiriesResponse{}, reader.filter(nil)
	return reply, c.await(ctx, func(t *table) {
		count := func(rows []index) (n uint64) {
			for _, i := range rows {
				if f.fits(t.row(i)) {
					n++
				}
			}
			return n
		}
		reply.Expired = count(t.ending(math.MinInt64, f.now))
		for rest := t.ending(f.now, never); len(rest) > 0; {
			end := time.Unix(t.row(rest[0]).end, 0).UTC()
			start := time.Date(end.Year(), end.Month(), 1, 0, 0, 0, 0, time.UTC)
			month := t.ending(end.Unix(), start.AddDate(0, 1, 0).Unix())
			n := uint64(len(month))
			if f.covers != nil {
				n = count(month)
			}
			if n > 0 {
				reply.Months = append(reply.Months, &pb.MonthCount{Start: timestamppb.New(start), Hosts: n})
			}
			rest = rest[len(month):]
		}
	})
}
