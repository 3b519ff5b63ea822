package flow

import "sync"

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
