package postgres

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOnlyKeysThatWritesKeepReadingAreReadAhead(t *testing.T) {
	t.Parallel()
	var h habits
	for n := range 2 {
		assert.Empty(t, h.begin())
		h.note("head", nil)
		h.note("long", make([]byte, maxHabitBytes+1))
		for range 2 {
			h.note(fmt.Sprint("host", n), nil)
		}
	}
	for range habitSpan {
		assert.Equal(t, []string{"head"}, h.begin())
	}
	assert.Empty(t, h.begin())
	assert.Empty(t, h.reads)
}
