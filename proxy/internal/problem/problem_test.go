package problem

import (
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestNotesAreBoundedAndFade(t *testing.T) {
	b := NewBoard(slog.New(slog.DiscardHandler), func() {})
	for i := range 3 * maxNotes {
		b.Note(fmt.Sprint("web", i), fmt.Sprint("web", i), time.Hour)
	}
	assert.Equal(t, []string{"web10", "web11", "web12", "web13", "web14"}, b.List())

	b.Note("web12", "again", time.Millisecond)
	assert.Eventually(t, func() bool { return len(b.List()) == maxNotes-1 }, time.Minute, time.Millisecond)
}
