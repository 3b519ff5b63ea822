package authority

import (
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/flow"
)

// frontendBoard holds what each frontend last reported, to this authority or
// another. It is not durable: frontends report again as soon as they connect.
type frontendBoard struct {
	mu        sync.Mutex
	rows      map[string]*frontendRow
	elsewhere map[string]*pb.FrontendStatus
	// peers are the notes of the other authorities that serve.
	peers []*pb.AuthorityNote
	// reported is for news at this authority, and changed for news at any.
	reported, changed flow.Signal
}

type frontendRow struct {
	streams  int
	source   string
	lastSeen *timestamppb.Timestamp
	report   *pb.Report
	skew     *durationpb.Duration
}

func (b *frontendBoard) update(name string, fn func(*frontendRow)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.rows == nil {
		b.rows = map[string]*frontendRow{}
	}
	if b.rows[name] == nil {
		b.rows[name] = &frontendRow{}
	}
	fn(b.rows[name])
	b.reported.Broadcast()
	b.changed.Broadcast()
}

func (row *frontendRow) status(name string) *pb.FrontendStatus {
	return &pb.FrontendStatus{Name: name, Connected: row.streams > 0, LastSeen: row.lastSeen, Source: row.source, Report: row.report, ClockSkew: row.skew}
}

// own returns what was reported to this authority.
func (b *frontendBoard) own() []*pb.FrontendStatus {
	b.mu.Lock()
	defer b.mu.Unlock()
	statuses := make([]*pb.FrontendStatus, 0, len(b.rows))
	for name, row := range b.rows {
		statuses = append(statuses, row.status(name))
	}
	return statuses
}

// learn replaces what is known from other authorities.
func (b *frontendBoard) learn(notes []peerNote) {
	elsewhere := map[string]*pb.FrontendStatus{}
	var peers []*pb.AuthorityNote
	for _, note := range notes {
		if note.serving {
			peers = append(peers, note.AuthorityNote)
		}
		for _, status := range note.GetFrontends() {
			if status.GetReport() != nil {
				vetReport(status.GetName(), status.GetReport())
			}
			status.Connected = status.GetConnected() && note.serving
			elsewhere[status.GetName()] = fresher(status, elsewhere[status.GetName()])
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.elsewhere, b.peers = elsewhere, peers
	b.changed.Broadcast()
}

func (b *frontendBoard) servingPeers() []*pb.AuthorityNote {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.peers
}

// fresher chooses between two views of a frontend, of which other may be nil.
func fresher(one, other *pb.FrontendStatus) *pb.FrontendStatus {
	later := other.GetLastSeen().AsTime().After(one.GetLastSeen().AsTime())
	if one.GetConnected() == other.GetConnected() && later || !one.GetConnected() && other.GetConnected() {
		return other
	}
	return one
}

func (b *frontendBoard) status(name string) *pb.FrontendStatus {
	b.mu.Lock()
	defer b.mu.Unlock()
	status := &pb.FrontendStatus{Name: name}
	if row := b.rows[name]; row != nil {
		status = row.status(name)
	}
	return proto.CloneOf(fresher(status, b.elsewhere[name]))
}
