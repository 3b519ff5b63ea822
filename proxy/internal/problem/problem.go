// Package problem keeps the list of what an operator should look at.
package problem

import (
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// maxNotes is how many local changes a board tells of. The log has them all.
const maxNotes = 5

// Board holds one problem for each topic. It is safe for concurrent use.
type Board struct {
	kind     pb.ProblemKind
	logger   *slog.Logger
	onChange func()

	mu       sync.Mutex
	standing map[string]string
	notes    []note
}

type note struct {
	topic  string
	fading *time.Timer
}

// NewBoard returns a board for one kind of problem. It calls onChange whenever
// List would give another answer.
func NewBoard(kind pb.ProblemKind, logger *slog.Logger, onChange func()) *Board {
	return &Board{kind: kind, logger: logger, onChange: onChange, standing: map[string]string{}}
}

// Set records what is wrong with a topic, or with nil that nothing is. Retries
// word their failures differently, so only the beginning and the end are logged.
func (b *Board) Set(topic string, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	old, stands := b.standing[topic]
	switch {
	case err == nil && stands:
		b.logger.Info("a problem is over", "with", topic)
		delete(b.standing, topic)
	case err == nil || err.Error() == old:
		return
	default:
		if !stands {
			b.logger.Warn("there is a problem", "with", topic, "problem", err)
		}
		b.standing[topic] = err.Error()
	}
	b.onChange()
}

// Note records something that was put right, and lists it until it has not recurred for fade.
func (b *Board) Note(topic, text string, fade time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if i := b.noteOf(topic); i >= 0 {
		b.notes[i].fading.Stop()
		b.notes = slices.Delete(b.notes, i, i+1)
	} else if len(b.notes) == maxNotes {
		b.notes[0].fading.Stop()
		delete(b.standing, b.notes[0].topic)
		b.notes = b.notes[1:]
	}
	b.notes = append(b.notes, note{topic, time.AfterFunc(fade, func() { b.Set(topic, nil) })})
	if b.standing[topic] != text {
		b.logger.Warn("undid a local change", "to", topic, "problem", text)
		b.standing[topic] = text
		b.onChange()
	}
}

func (b *Board) noteOf(topic string) int {
	return slices.IndexFunc(b.notes, func(n note) bool { return n.topic == topic })
}

// List returns the problems in the order of their topics. Notes count as drift.
func (b *Board) List() (problems []*pb.Problem) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, topic := range slices.Sorted(maps.Keys(b.standing)) {
		kind := b.kind
		if b.noteOf(topic) >= 0 {
			kind = pb.ProblemKind_PROBLEM_KIND_DRIFT
		}
		problems = append(problems, &pb.Problem{Kind: kind, Text: b.standing[topic]})
	}
	return problems
}
