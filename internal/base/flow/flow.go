package flow

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// Signal wakes every waiter at once and never blocks its sender. The zero value is ready.
type Signal struct {
	mu   sync.Mutex
	next chan struct{}
}

// Next returns a channel that the next Broadcast closes. Take it before reading
// the state that it guards, so that no change falls between the two.
func (s *Signal) Next() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next == nil {
		s.next = make(chan struct{})
	}
	return s.next
}

// Broadcast wakes those who hold a channel from Next.
func (s *Signal) Broadcast() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next != nil {
		close(s.next)
		s.next = nil
	}
}

// Wake tells the one goroutine that reads pending to look again, and never
// blocks. The channel needs a buffer of one, which stands for any number of calls.
func Wake(pending chan<- struct{}) {
	select {
	case pending <- struct{}{}:
	default:
	}
}

// patience is how long a round may hold up the next, as one on a dead connection would.
const patience = 250 * time.Millisecond

// Batcher does its work for one round of callers at a time, unless a round is overdue.
// Nobody joins a round that has begun, so an answer is never older than its question.
type Batcher[In, Out any] struct {
	work func([]In) (Out, error)

	mu      sync.Mutex
	next    *round[In, Out]
	working bool
}

type round[In, Out any] struct {
	inputs        []In
	output        Out
	err           error
	done, overdue chan struct{}
}

// NewBatcher returns a batcher whose work gets the inputs of a round, and answers them all with
// one output. It must be safe to repeat, and to run beside itself.
func NewBatcher[In, Out any](work func([]In) (Out, error)) *Batcher[In, Out] {
	return &Batcher[In, Out]{work: work}
}

// Do waits for the next round, or until ctx ends. If that round is overdue it joins
// one more, and takes the first answer. A round goes on for the others.
func (g *Batcher[In, Out]) Do(ctx context.Context, input In) (none Out, err error) {
	if err := ctx.Err(); err != nil {
		return none, err
	}
	first := g.join(input)
	for second, overdue := first, first.overdue; ; {
		select {
		case <-first.done:
			return first.output, first.err
		case <-second.done:
			return second.output, second.err
		case <-overdue:
			second, overdue = g.join(input), nil
		case <-ctx.Done():
			return none, ctx.Err()
		}
	}
}

func (g *Batcher[In, Out]) join(input In) *round[In, Out] {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.next == nil {
		g.next = &round[In, Out]{done: make(chan struct{}), overdue: make(chan struct{})}
	}
	g.next.inputs = append(g.next.inputs, input)
	if !g.working {
		g.working = true
		go g.run()
	}
	return g.next
}

func (g *Batcher[In, Out]) run() {
	for r := g.take(); r != nil; r = g.take() {
		relief := time.AfterFunc(patience, func() {
			close(r.overdue)
			g.run()
		})
		r.output, r.err = g.work(r.inputs)
		close(r.done)
		if !relief.Stop() {
			return
		}
	}
}

func (g *Batcher[In, Out]) take() *round[In, Out] {
	g.mu.Lock()
	defer g.mu.Unlock()
	r := g.next
	g.next, g.working = nil, r != nil
	return r
}

const (
	burst    = 100
	interval = 10 * time.Second
)

// LogQuota allows a burst of lines, and then one now and then. The zero value is ready.
type LogQuota struct {
	mu        sync.Mutex
	allowance *rate.Limiter
	skipped   int
}

// Spend returns the logger for one line, which is silent past the quota. The
// next line that is written says how many were not.
func (q *LogQuota) Spend(logger *slog.Logger) *slog.Logger {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.allowance == nil {
		q.allowance = rate.NewLimiter(rate.Every(interval), burst)
	}
	if !q.allowance.Allow() {
		q.skipped++
		return slog.New(slog.DiscardHandler)
	}
	if q.skipped > 0 {
		logger, q.skipped = logger.With("lines_skipped", q.skipped), 0
	}
	return logger
}

// Sleep waits for d, and reports false if ctx ends first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
