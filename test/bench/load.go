//go:build linux

package main

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"fmt"
	"log"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// parallel calls do with each number below count, until the time is up or one call
// fails. It returns how many calls were made.
func parallel(workers, count int, limit time.Duration, do func(worker, n int) error) (int, error) {
	var next, done atomic.Int64
	var over atomic.Bool
	defer time.AfterFunc(limit, func() { over.Store(true) }).Stop()
	var group errgroup.Group
	for worker := range workers {
		group.Go(func() error {
			for n := int(next.Add(1)) - 1; n < count; n = int(next.Add(1)) - 1 {
				if err := do(worker, n); err != nil {
					over.Store(true)
					return err
				}
				if done.Add(1); over.Load() {
					break
				}
			}
			return nil
		})
	}
	err := group.Wait()
	return int(done.Load()), err
}

// each is parallel without a time limit.
func each(workers, count int, do func(worker, n int) error) error {
	_, err := parallel(workers, count, math.MaxInt64, do)
	return err
}

// rate times some work, which says how many operations it made.
func rate(what, of string, pids []int, work func() (int, error)) (figure, error) {
	serverBefore := cpuTime(pids)
	clientBefore, start := processCPU(os.Getpid()), time.Now()
	count, err := work()
	elapsed, client := time.Since(start), processCPU(os.Getpid())-clientBefore
	if err != nil {
		return figure{}, fmt.Errorf("%s, %s: %w", what, of, err)
	}
	n := float64(count)
	f := figure{of, n / elapsed.Seconds(), "/s", milliseconds(cpuTime(pids)-serverBefore) / n, milliseconds(client) / n}
	log.Printf("%s, %s", what, f)
	return f, nil
}

// turns is how often inTurns measures each subject.
const turns = 5

// inTurns measures the subjects one after another, several times over, and returns the
// median figure of each. A machine's speed drifts, and so all meet the same.
func inTurns[T any](subjects []T, measure func(subject T, turn int) (figure, error)) ([]figure, error) {
	taken, medians := make([][]figure, len(subjects)), make([]figure, len(subjects))
	for turn := range turns {
		for i, subject := range subjects {
			f, err := measure(subject, turn)
			if err != nil {
				return medians, err
			}
			taken[i] = append(taken[i], f)
		}
	}
	for i, figures := range taken {
		slices.SortFunc(figures, func(a, b figure) int { return cmp.Compare(a.Value, b.Value) })
		medians[i] = figures[turns/2]
	}
	return medians, nil
}

// timeEach turns a rate into the time that one operation takes.
func (f figure) timeEach() figure {
	if f.Value > 0 {
		f.Value, f.Unit = 1000/f.Value, "ms"
	}
	return f
}

// cpuEach turns a rate into the server's CPU time for one operation.
func (f figure) cpuEach() figure {
	if f.ServerCPU == 0 {
		return figure{}
	}
	return figure{Of: f.Of, Value: f.ServerCPU, Unit: "CPU-ms"}
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

// percentile uses the nearest rank.
func percentile(times []time.Duration, p float64) time.Duration {
	return slices.Sorted(slices.Values(times))[int(math.Ceil(p/100*float64(len(times))))-1]
}

// pool is clients that have shaken hands before the clock starts.
type pool []*client

func (s *server) connect(config *tls.Config, clients int) (pool, error) {
	p := make(pool, clients)
	for n := range p {
		p[n] = &client{address: s.address, config: config}
	}
	// A server finishes its half of the handshake only with the first request.
	err := each(clients, clients, func(_, n int) error {
		_, err := p[n].do(s.getPEM("certificate/ca"))
		return err
	})
	if err != nil {
		p.close()
		return nil, fmt.Errorf("%s: %w", s.name, err)
	}
	return p, nil
}

func (p pool) close() {
	for _, c := range p {
		c.close()
	}
}

// read repeats the requests in turn, and afterwards checks every distinct answer to each.
func (s *server) read(what string, config *tls.Config, clients int, duration time.Duration, requests [][]byte, check func(n int, body []byte) error) (figure, error) {
	p, err := s.connect(config, clients)
	if err != nil {
		return figure{}, err
	}
	defer p.close()
	answers := make([]map[int][][]byte, clients)
	for n := range answers {
		answers[n] = map[int][][]byte{}
	}
	fetch := func(worker, n int) error {
		n %= len(requests)
		body, err := p[worker].do(requests[n])
		if seen := answers[worker][n]; len(seen) == 0 || !bytes.Equal(seen[len(seen)-1], body) {
			answers[worker][n] = append(seen, bytes.Clone(body))
		}
		return err
	}
	// Caches fill, and a JVM compiles.
	if _, err := parallel(clients, math.MaxInt, duration/3, fetch); err != nil {
		return figure{}, fmt.Errorf("%s, %s: %w", what, s.name, err)
	}
	f, err := rate(what, s.name, s.pids, func() (int, error) { return parallel(clients, math.MaxInt, duration, fetch) })
	if err != nil {
		return figure{}, err
	}
	for _, byRequest := range answers {
		for n, bodies := range byRequest {
			for _, body := range bodies {
				if err := check(n, body); err != nil {
					return figure{}, s.wrong(what, err)
				}
			}
		}
	}
	return f, nil
}

func (s *server) wrong(what string, err error) error {
	return fmt.Errorf("%s, %s: wrong answer: %w", what, s.name, err)
}

// processCPU reads a process's CPU clock, which is finer than the ticks in /proc.
// A process that is gone has used none.
func processCPU(pid int) time.Duration {
	const schedulerClock = 2
	var used unix.Timespec
	_ = unix.ClockGettime(int32(^pid<<3|schedulerClock), &used) //nolint:gosec // A pid has 22 bits.
	return time.Duration(used.Nano())
}

// cpuTime adds up the processes and their living descendants.
func cpuTime(pids []int) time.Duration {
	children := childProcesses()
	var total time.Duration
	for queue := slices.Clone(pids); len(queue) > 0; queue = append(queue[1:], children[queue[0]]...) {
		total += processCPU(queue[0])
	}
	return total
}

func childProcesses() map[int][]int {
	children := map[int][]int{}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		stat, _ := os.ReadFile("/proc/" + entry.Name() + "/stat")
		// The state and the parent follow the name, which may hold anything.
		if fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:])); len(fields) > 1 {
			parent, _ := strconv.Atoi(fields[1])
			children[parent] = append(children[parent], pid)
		}
	}
	return children
}
