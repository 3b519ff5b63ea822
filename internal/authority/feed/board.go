package feed

import (
	"errors"
	"maps"
	"regexp"
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/blocklist"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/salt/idlist"
)

const maxProblems = 20

// untypedCheck stands in where a frontend gave a problem no proper code.
var (
	untypedCheck = finding.Check{Code: "frontend-problem", Level: finding.Fault, Fix: "read the log on that machine"}
	properCode   = regexp.MustCompile(`^[a-z][a-z0-9-]{0,39}$`)
)

var (
	handOverCheck  = finding.Check{Code: finding.HandOver, Level: finding.Fault, Hold: finding.Blocks, Fix: "upgrade fleetpki on that machine, and leave its --dir as it is"}
	errOldHoldover = errors.New("it remembers decisions that the restore lost, and its release cannot hand them over")
)

// Attach counts a frontend as connected until detach is called.
func (f *Feed) Attach(c commit.Caller) (detach func()) {
	count := func(n int) {
		f.board.update(c.Grant.GetName(), func(row *frontendRow) {
			row.streams, row.source, row.lastSeen = row.streams+n, c.Source, timestamppb.New(f.clock.Now())
		})
	}
	count(1)
	return func() { count(-1) }
}

// Report takes a frontend's word for how far it has got.
func (f *Feed) Report(c commit.Caller, report *pb.Report) {
	if report == nil {
		return
	}
	vetReport(c.Grant.GetName(), report)
	f.board.update(c.Grant.GetName(), func(row *frontendRow) {
		row.report, row.lastSeen = report, timestamppb.New(f.clock.Now())
		if report.GetTime() != nil {
			row.skew = durationpb.New(report.GetTime().AsTime().Sub(f.clock.Now()))
		}
	})
}

// vetReport bounds what a frontend says, and makes every finding one about that
// frontend. Codes become labels of metrics, so they are not free text.
func vetReport(frontend string, report *pb.Report) {
	if len(report.GetLosses()) > 0 {
		report.Problems = slices.Insert(report.GetProblems(), 0, handOverCheck.Problem(pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY, errOldHoldover))
		report.Losses, report.MoreLosses = nil, 0
	}
	report.Version, report.Problems = commit.Clip(report.GetVersion(), 100), report.GetProblems()[:min(len(report.GetProblems()), maxProblems)]
	report.Blocked = blocklist.Reported(report.GetBlocked())
	for i, name := range report.GetBlocked() {
		report.Blocked[i] = commit.Clip(name, 255)
	}
	if master := report.GetSaltMaster(); master != nil {
		master.Id, master.Version = commit.Clip(master.GetId(), 300), commit.Clip(master.GetVersion(), 100)
		master.RekeyObstacle, master.SigningKey = commit.Clip(master.GetRekeyObstacle(), 1000), commit.Clip(master.GetSigningKey(), 100)
		if idlist.Scope(master.GetScope()).Check() != nil {
			master.Scope = nil
		}
	}
	for _, problem := range report.GetProblems() {
		problem.Text = commit.Clip(problem.GetText(), 2000)
		found := problem.GetFinding()
		if !properCode.MatchString(found.GetCode()) {
			found, problem.Hold = untypedCheck.Foundf(frontend, "%s", problem.GetText()), finding.Delays
		}
		if found.GetLevel() != finding.Warning && found.GetLevel() != finding.Unknown {
			found.Level = finding.Fault
		}
		found.Subject, found.Cause, found.Fix = frontend, commit.Clip(found.GetCause(), 1000), commit.Clip(found.GetFix(), 1000)
		problem.Finding = found
	}
}

// board holds what each frontend last reported, to this authority or
// another. It is not durable: frontends report again as soon as they connect.
type board struct {
	mu        sync.Mutex
	rows      map[string]*frontendRow
	elsewhere map[string]*pb.FrontendStatus
	// news is for reports to this authority, and changed for those to any.
	news    *flow.Signal
	changed flow.Signal
}

type frontendRow struct {
	streams  int
	source   string
	lastSeen *timestamppb.Timestamp
	report   *pb.Report
	skew     *durationpb.Duration
}

func (b *board) update(name string, fn func(*frontendRow)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.rows[name] == nil {
		b.rows[name] = &frontendRow{}
	}
	fn(b.rows[name])
	b.news.Broadcast()
	b.changed.Broadcast()
}

func (row *frontendRow) status(name string) *pb.FrontendStatus {
	return &pb.FrontendStatus{Name: name, Connected: row.streams > 0, LastSeen: row.lastSeen, Source: row.source, Report: row.report, ClockSkew: row.skew}
}

// fresher chooses between two views of a frontend, of which other may be nil.
func fresher(one, other *pb.FrontendStatus) *pb.FrontendStatus {
	later := other.GetLastSeen().AsTime().After(one.GetLastSeen().AsTime())
	if one.GetConnected() == other.GetConnected() && later || !one.GetConnected() && other.GetConnected() {
		return other
	}
	return one
}

func (b *board) status(name string) *pb.FrontendStatus {
	b.mu.Lock()
	defer b.mu.Unlock()
	status := &pb.FrontendStatus{Name: name}
	if row := b.rows[name]; row != nil {
		status = row.status(name)
	}
	return proto.CloneOf(fresher(status, b.elsewhere[name]))
}

// KeepOnly forgets the reports of the frontends that are neither connected nor among names, which are sorted.
func (f *Feed) KeepOnly(names []string) {
	f.board.mu.Lock()
	defer f.board.mu.Unlock()
	maps.DeleteFunc(f.board.rows, func(name string, row *frontendRow) bool {
		_, kept := slices.BinarySearch(names, name)
		return !kept && row.streams == 0
	})
}

// Own returns what was reported to this authority.
func (f *Feed) Own() (statuses []*pb.FrontendStatus) {
	f.board.mu.Lock()
	defer f.board.mu.Unlock()
	for name, row := range f.board.rows {
		statuses = append(statuses, row.status(name))
	}
	return statuses
}

// Learn replaces what is known from the other authorities of a database.
func (f *Feed) Learn(statuses []*pb.FrontendStatus) {
	elsewhere := map[string]*pb.FrontendStatus{}
	for _, status := range statuses {
		if status.GetReport() != nil {
			vetReport(status.GetName(), status.GetReport())
		}
		elsewhere[status.GetName()] = fresher(status, elsewhere[status.GetName()])
	}
	f.board.mu.Lock()
	defer f.board.mu.Unlock()
	f.board.elsewhere = elsewhere
	f.Wake()
}

// Wake has every Await look at the frontends again.
func (f *Feed) Wake() { f.board.changed.Broadcast() }
