package events

import "time"

const (
	MaxStreams        = maxStreams
	MaxStreamsPerUser = maxStreamsPerUser
)

func (h *Hub) SetHeartbeat(every time.Duration) { h.heartbeat = every }

func (h *Hub) OpenStreams() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.streams)
}
