package postgres

import "maps"

const (
	// habitSpan is for how many writes a key is remembered after the last that read it.
	habitSpan = 4
	// These bound what is remembered, and what is read in vain.
	maxRemembered, maxHabits, maxHabitBytes = 1024, 32, 32 << 10
)

// habits knows the keys that one write after another reads, such as the log's head and the counts. They are
// read in the round trip that takes the lock, and so need none of their own. No value outlives its transaction.
// Only the holder of the writer's connection may use it.
type habits struct {
	writes int
	reads  map[string]habit
}

type habit struct {
	// last is the latest write that read the key.
	last     int
	repeated bool
}

// begin returns the keys that the next write is likely to read.
func (h *habits) begin() (keys []string) {
	h.writes++
	maps.DeleteFunc(h.reads, func(_ string, read habit) bool { return h.writes-read.last > habitSpan })
	for key, read := range h.reads {
		if read.repeated && len(keys) < maxHabits {
			keys = append(keys, key)
		}
	}
	return keys
}

func (h *habits) note(key string, value []byte) {
	if h.reads == nil {
		h.reads = map[string]habit{}
	}
	if read, known := h.reads[key]; read.last != h.writes && len(value) <= maxHabitBytes && (known || len(h.reads) < maxRemembered) {
		h.reads[key] = habit{h.writes, known}
	}
}
