package authority

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/catalog"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
)

func (a *Authority) newCatalog() *catalog.Catalog {
	return catalog.New(a.db, catalog.Source{
		All: func(ctx context.Context, send func([]*pb.Entry) error) error {
			return a.List(ctx, Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN}}, &pb.ListRequest{}, send)
		},
		Describer: a.describer,
	})
}

// Browsing keeps the catalog at hand, which then spares Status a reading of every host.
func (a *Authority) Browsing() { a.catalog.Keep() }

func (a *Authority) readerOf(c Caller) catalog.Reader {
	return catalog.Reader{Patterns: c.Grant.GetPatterns(), Now: a.now()}
}

// FindHosts returns a page of the hosts that match and that the caller covers.
func (a *Authority) FindHosts(ctx context.Context, c Caller, r *pb.FindHostsRequest) (*pb.FindHostsResponse, error) {
	if err := cmp.Or(c.RequireReader(), checkSearch(r.GetSearch(), r.GetFact())); err != nil {
		return nil, err
	}
	if pb.Order_name[int32(r.GetOrder())] == "" {
		return nil, errkind.Invalid.Errorf("this authority cannot sort hosts in that order; upgrade fleetpki there")
	}
	reply, err := a.catalog.Find(ctx, a.readerOf(c), r)
	if err != nil {
		return nil, err
	}
	err = a.describeHosts(ctx, reply.GetHosts(), r.GetExplain())
	// One may have gone just now.
	reply.Hosts = slices.DeleteFunc(reply.Hosts, func(h *pb.HostView) bool { return len(h.GetEntries()) == 0 })
	return reply, err
}

// maxSearch is the longest name. It bounds the work of a pattern.
const maxSearch = 255

func checkSearch(texts ...string) error {
	if slices.ContainsFunc(texts, func(text string) bool { return len(text) > maxSearch }) {
		return errkind.Invalid.Errorf("a search takes %d bytes at most; shorten it", maxSearch)
	}
	return nil
}

// GetHosts returns what some names hold.
func (a *Authority) GetHosts(ctx context.Context, c Caller, r *pb.GetHostsRequest) (*pb.GetHostsResponse, error) {
	if err := c.RequireReader(); err != nil {
		return nil, err
	}
	if len(r.GetTargets()) > rpc.MaxTargets {
		return nil, errkind.Invalid.Errorf("a call takes %d names at most; send them in batches", rpc.MaxTargets)
	}
	reply := &pb.GetHostsResponse{}
	for _, target := range r.GetTargets() {
		if statesOfKind[target.GetKind()] == nil {
			return nil, errkind.Invalid.Errorf("the console decides on Puppet and Salt hosts only; use the command line for other kinds")
		}
		if err := c.RequireNames(target.GetName()); err != nil {
			return nil, err
		}
		reply.Hosts = append(reply.Hosts, &pb.HostView{Name: target.GetName(), Kind: target.GetKind()})
	}
	return reply, a.describeHosts(ctx, reply.GetHosts(), r.GetExplain())
}

// describeHosts fills in hosts that have only a name and a kind.
func (a *Authority) describeHosts(ctx context.Context, hosts []*pb.HostView, explain bool) error {
	return a.db.View(ctx, func(v *state.View) (err error) {
		names := make([]state.HostName, len(hosts))
		for i, h := range hosts {
			names[i] = state.HostName{Kind: h.GetKind(), Name: h.GetName()}
		}
		v.PrefetchHosts(names)
		describe := a.describer(v)
		for _, h := range hosts {
			h.Entries = describe(h.GetKind(), h.GetName())
			for _, e := range h.GetEntries() {
				e.Pem = ""
			}
			if explain && err == nil {
				h.Explanation, err = a.gate.ExplainIn(v, h.GetKind(), h.GetName())
			}
		}
		return err
	})
}

const (
	eventsPerCall = 50
	// readPerCall is how many events a call reads, and one change more. It bounds the cost of a search that finds little.
	readPerCall = 1000
)

// FindEvents reads the audit trail backwards, a bounded stretch at a time.
func (a *Authority) FindEvents(ctx context.Context, c Caller, r *pb.FindEventsRequest) (*pb.FindEventsResponse, error) {
	if err := cmp.Or(c.RequireReader(), checkSearch(r.GetSearch(), r.GetActor())); err != nil {
		return nil, err
	}
	return state.Read(ctx, a.db, func(v *state.View) *pb.FindEventsResponse {
		reply, named, acted := &pb.FindEventsResponse{}, glob.Searcher(r.GetSearch()), glob.Searcher(r.GetActor())
		revisions, whole := revisionsToSearch(v, c, r)
		if whole {
			named = func(folded string) bool { return folded == strings.ToLower(r.GetSearch()) }
		}
		read := 0
		for revision, change := range v.Changes(revisions) {
			if read >= readPerCall {
				reply.Next = &pb.TrailPlace{Revision: revision}
				break
			}
			read += max(1, len(change.GetEvents()))
			at := change.GetTime().AsTime()
			items := state.HistoryItems(revision, change, func(event *pb.Event) bool {
				return (r.GetAction() == 0 || event.GetAction() == r.GetAction()) && named(strings.ToLower(event.GetName())) && acted(strings.ToLower(change.GetActor().GetName())) &&
					(r.GetSince() == nil || !at.Before(r.GetSince().AsTime())) && (r.GetUntil() == nil || at.Before(r.GetUntil().AsTime())) && maySee(c, event)
			})
			slices.Reverse(items)
			sent := 0
			if revision == r.GetFrom().GetRevision() {
				sent = min(int(r.GetFrom().GetSent()), len(items))
			}
			taken := min(len(items)-sent, eventsPerCall-len(reply.GetItems()))
			if reply.Items, reply.Reached = append(reply.Items, items[sent:sent+taken]...), timestamppb.New(at); sent+taken < len(items) {
				reply.Next = &pb.TrailPlace{Revision: revision, Sent: uint32(sent + taken)} //nolint:gosec // No change has that many events.
				break
			}
		}
		return reply
	})
}

// revisionsToSearch returns more than a call reads, or all that there are, newest first. whole says that they are those of a
// name that was given whole, for which there is an index. Dates narrow nothing here: a clock that was wrong leaves the log out of order.
func revisionsToSearch(v *state.View, c Caller, r *pb.FindEventsRequest) (revisions []uint64, whole bool) {
	newest := min(v.Head().Revision, cmp.Or(r.GetFrom().GetRevision(), v.Head().Revision))
	if revisions = v.RevisionsOf(r.GetSearch(), c.Covers); len(revisions) > 0 && !glob.IsPattern(r.GetSearch()) {
		return slices.DeleteFunc(revisions, func(revision uint64) bool { return revision > newest }), true
	}
	revisions = nil
	for revision := newest; revision > 0 && len(revisions) <= readPerCall; revision-- {
		revisions = append(revisions, revision)
	}
	return revisions, false
}
