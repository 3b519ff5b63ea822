package worker

import (
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

// maxNotes is how many local changes a board tells of. The log has them all.
const maxNotes = 5

// Board holds one problem for each check. It is safe for concurrent use.
type Board struct {
	env  Env
	kind pb.ProblemKind

	mu sync.Mutex
	// standing is by code, and for a note by code and file.
	standing map[string]*pb.Problem
	notes    []note
}

type note struct {
	key    string
	fading *time.Timer
}

// NewBoard returns a board for one kind of problem. It calls OnChange whenever List would give another answer.
func (e Env) NewBoard(kind pb.ProblemKind) *Board {
	return &Board{env: e, kind: kind, standing: map[string]*pb.Problem{}}
}

// Set records what a check found, or with nil that it passed. Retries word
// their failures differently, so only the beginning and the end are logged.
func (b *Board) Set(check finding.Check, err error) {
	if err == nil {
		b.clear(check.Code)
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	old, next := b.standing[check.Code], check.Problem(b.kind, err)
	if old == nil {
		b.env.Logger.Warn("there is a problem", "code", check.Code, "problem", next.GetText())
	}
	if !proto.Equal(old, next) {
		b.standing[check.Code] = next
		b.env.OnChange()
	}
}

// SetAmong is Set for one of several checks that exclude each other, and clears the others.
// It sets first, so that List is never empty in between.
func (b *Board) SetAmong(rivals []finding.Check, check finding.Check, err error) {
	b.Set(check, err)
	for _, rival := range rivals {
		if rival.Code != check.Code {
			b.clear(rival.Code)
		}
	}
}

func (b *Board) clear(key string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if old := b.standing[key]; old != nil {
		b.env.Logger.Info("a problem is over", "code", old.GetFinding().GetCode())
		delete(b.standing, key)
		b.env.OnChange()
	}
}

// Note records a local change to a file that was put right, and lists it until it has not recurred for fade.
func (b *Board) Note(check finding.Check, file string, err error, fade time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	key, next := check.Code+" "+file, check.Problem(pb.ProblemKind_PROBLEM_KIND_DRIFT, err)
	if i := slices.IndexFunc(b.notes, func(n note) bool { return n.key == key }); i >= 0 {
		b.notes[i].fading.Stop()
		b.notes = slices.Delete(b.notes, i, i+1)
	} else if len(b.notes) == maxNotes {
		b.notes[0].fading.Stop()
		delete(b.standing, b.notes[0].key)
		b.notes = b.notes[1:]
	}
	b.notes = append(b.notes, note{key, time.AfterFunc(fade, func() { b.clear(key) })})
	if !proto.Equal(b.standing[key], next) {
		b.env.Logger.Warn("undid a local change", "to", file, "problem", next.GetText())
		b.standing[key] = next
		b.env.OnChange()
	}
}

// Forget takes back a note before it has faded.
func (b *Board) Forget(check finding.Check, file string) { b.clear(check.Code + " " + file) }

// List returns the problems in the order of their codes. Notes count as drift.
func (b *Board) List() (problems []*pb.Problem) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, key := range slices.Sorted(maps.Keys(b.standing)) {
		problems = append(problems, proto.CloneOf(b.standing[key]))
	}
	return problems
}
