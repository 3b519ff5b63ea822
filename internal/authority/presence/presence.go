package presence

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/cluster"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/feed"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/sighting"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	// jump is how far the date may move against elapsed time between two rounds.
	jump = 500 * time.Millisecond
	// rememberEvery is how often the watched time is stored. A break loses as much of it.
	rememberEvery = 10 * time.Minute
)

var kinds = []pb.Kind{pb.Kind_KIND_PUPPET, pb.Kind_KIND_SALT}

// Presence is one authority's part in watching the fleet. It is safe for concurrent use.
type Presence struct {
	db      *state.DB
	clock   *commit.Clock
	commit  *commit.Committer
	signer  *signer.Signer
	feed    *feed.Feed
	cluster *cluster.Cluster
	gate    *admission.Gate

	own sighting.Log

	mu sync.Mutex
	// coverage is that of this authority, and of the frontends that have reported to it.
	coverage map[place]*pb.Coverage
}

type place struct {
	frontend string
	kind     pb.Kind
}

// New returns a Presence that stores nothing of its own until Run.
func New(m *commit.Committer, s *signer.Signer, f *feed.Feed, c *cluster.Cluster, g *admission.Gate) *Presence {
	p := &Presence{db: m.DB, clock: m.Clock, commit: m, signer: s, feed: f, cluster: c, gate: g, coverage: map[place]*pb.Coverage{}}
	c.Coverage = p.ownCoverage
	return p
}

// Note records a request to this authority.
func (p *Presence) Note(peer state.Peer) { p.own.NotePeer(peer.Certificate, peer.Issuance) }

// now has no monotonic part, which would hide a jump.
func (p *Presence) now() time.Time { return p.clock.Now().Round(0) }

func (p *Presence) ownCoverage() []*pb.Coverage {
	p.mu.Lock()
	defer p.mu.Unlock()
	// The frontends of a pool come and go under ever new names.
	maps.DeleteFunc(p.coverage, func(_ place, c *pb.Coverage) bool { return p.now().Sub(c.GetReported().AsTime()) > rememberEvery })
	return slices.Collect(maps.Values(p.coverage))
}

func (p *Presence) cover(c *pb.Coverage) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.coverage[place{c.GetFrontend(), c.GetKind()}] = c
}

// Run stores this authority's sightings and retires hosts, until ctx ends.
func (p *Presence) Run(ctx context.Context) {
	var jobs sync.WaitGroup
	defer jobs.Wait()
	jobs.Go(func() { p.keepRetiring(ctx) })
	jobs.Go(func() {
		for flow.Sleep(ctx, rememberEvery) {
			_ = p.remember(ctx) // The next time makes up for a failure.
		}
	})
	date, elapsed := p.now(), time.Now()
	for again := true; again; again = flow.Sleep(ctx, sighting.Interval) {
		lastDate, lastElapsed := date, elapsed
		if date, elapsed = p.now(), time.Now(); (date.Sub(lastDate) - elapsed.Sub(lastElapsed)).Abs() > jump {
			p.own.Break()
			p.mu.Lock()
			clear(p.coverage)
			p.mu.Unlock()
		}
		unbroken := p.own.Pulse()
		// While the store is away, no request can be identified.
		if p.flush(ctx) != nil || p.db.CatchUp(ctx) != nil {
			p.own.Break()
			continue
		}
		for _, kind := range kinds {
			p.cover(&pb.Coverage{Kind: kind, Vacant: kind == pb.Kind_KIND_SALT, Span: span(date.Add(-unbroken), date), Reported: timestamppb.New(date)})
		}
	}
	parting, cancel := context.WithTimeout(context.WithoutCancel(ctx), sighting.Interval)
	defer cancel()
	_ = p.flush(parting) // What is lost falls into the break that the next start makes.
}

func (p *Presence) flush(ctx context.Context) error {
	return p.own.Flush(func(batch []*pb.Sighting, _ bool) error { return p.store(ctx, "", batch, p.now()) })
}

// Report stores a frontend's sightings, and then takes its word for how well it sees.
func (p *Presence) Report(ctx context.Context, c commit.Caller, r *pb.ReportSightingsRequest) (*pb.ReportSightingsResponse, error) {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return nil, err
	}
	if len(r.GetSightings()) > sighting.MaxBatch {
		return nil, errkind.Invalid.Errorf("a call takes %d sightings at most; send them in batches", sighting.MaxBatch)
	}
	now := p.now()
	if err := p.store(ctx, c.Grant.GetName(), r.GetSightings(), now); err != nil {
		return nil, err
	}
	for _, l := range r.GetLookouts() {
		if !slices.Contains(kinds, l.GetKind()) {
			continue
		}
		// Nobody knows how long the call was on its way, only that it set out after the last reply.
		to := earlier(r.GetAfter().AsTime(), now.Add(-max(l.GetLag().AsDuration(), 0)))
		p.cover(&pb.Coverage{
			Frontend: c.Grant.GetName(), Kind: l.GetKind(), Blind: commit.Clip(l.GetBlind(), 300), Vacant: l.GetVacant(),
			Span: span(now.Add(-max(l.GetUnbroken().AsDuration(), 0)), to), Reported: timestamppb.New(now),
		})
	}
	calls, err := p.takeAnswers(ctx, c.Grant.GetName(), r.GetAnswers())
	return &pb.ReportSightingsResponse{Time: timestamppb.New(now), RollCalls: calls}, err
}

// store keeps the sightings of keys that are admitted, and drops the others.
func (p *Presence) store(ctx context.Context, frontend string, batch []*pb.Sighting, now time.Time) error {
	if len(batch) == 0 {
		return nil
	}
	_, err := p.db.Change(ctx, commit.Itself.Actor(), func(tx *state.Tx) error {
		names := make([]state.HostName, len(batch))
		for i, s := range batch {
			names[i] = state.HostName{Kind: s.GetKind(), Name: s.GetName()}
		}
		tx.PrefetchHosts(names)
		for _, s := range batch {
			at, part := now.Add(-max(s.GetAge().AsDuration(), 0)), admitted(&tx.View, s.GetKind(), s.GetName())
			// A sighting that names no key is that of the key which held the name at the time.
			if part != nil && (s.GetKeyIdentity() == part.identity || s.GetKeyIdentity() == "" && !at.Before(part.since)) {
				tx.PutLastSeen(part.kind, part.name, part.sighted(s, frontend, at, now))
			}
		}
		return nil
	})
	return err
}

// sighted returns the part's record with one more sighting. A batch is in no order, so that may be an earlier one.
func (p *part) sighted(s *pb.Sighting, frontend string, at, now time.Time) *pb.LastSeen {
	// A date in the future is from a clock that was ahead.
	supersedes := func(held *timestamppb.Timestamp) bool {
		return !at.Before(held.AsTime()) || held.AsTime().After(now.Add(time.Minute))
	}
	seen := proto.CloneOf(cmp.Or(p.seen, &pb.LastSeen{KeyIdentity: p.identity}))
	latest := supersedes(seen.GetTime())
	if latest {
		seen.Time, seen.Frontend = timestamppb.New(at), frontend
	}
	if proof := s.GetSigning(); proof != nil && supersedes(seen.GetSigning().GetTime()) {
		seen.Signing = &pb.SigningProof{KeyIdentity: commit.Clip(proof.GetKeyIdentity(), 100), Holds: proof.GetHolds(), Time: timestamppb.New(at)}
	}
	if s.GetIssuerId() != "" && (latest || seen.GetShownIssuerId() == "") {
		seen.ShownIssuerId = commit.Clip(s.GetIssuerId(), 100)
	}
	if s.GetListed() {
		seen.Listed = seen.GetTime()
	}
	return seen
}

func span(from, to time.Time) *pb.Span {
	return &pb.Span{From: timestamppb.New(from), To: timestamppb.New(to)}
}

func earlier(x, y time.Time) time.Time {
	if y.Before(x) {
		return y
	}
	return x
}

func later(x, y time.Time) time.Time {
	if y.After(x) {
		return y
	}
	return x
}
