package worker

import (
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

var (
	drift = finding.Check{Code: "drift"}
	env   = Env{Logger: slog.New(slog.DiscardHandler), OnChange: func() {}}
)

func TestNotesAreBoundedAndFade(t *testing.T) {
	b := env.NewBoard(pb.ProblemKind_PROBLEM_KIND_SALT_MIRROR)
	for i := range 3 * maxNotes {
		b.Note(drift, fmt.Sprint("web", i), fmt.Errorf("web%d", i), time.Hour)
	}
	var texts []string
	for _, problem := range b.List() {
		texts = append(texts, problem.GetText())
	}
	assert.Equal(t, []string{"web10", "web11", "web12", "web13", "web14"}, texts)

	b.Note(drift, "web12", errors.New("again"), time.Millisecond)
	assert.Eventually(t, func() bool { return len(b.List()) == maxNotes-1 }, time.Minute, time.Millisecond)
}

func TestANoteIsDriftAndNoFaultOfTheMirror(t *testing.T) {
	b := env.NewBoard(pb.ProblemKind_PROBLEM_KIND_SALT_MIRROR)
	b.Set(finding.Check{Code: "disk"}, errors.New("the disk is full"))
	b.Note(drift, "web1", errors.New("it was accepted locally"), time.Hour)
	problems := b.List()
	require.Len(t, problems, 2)
	assert.Equal(t, pb.ProblemKind_PROBLEM_KIND_SALT_MIRROR, problems[0].GetKind())
	assert.Equal(t, pb.ProblemKind_PROBLEM_KIND_DRIFT, problems[1].GetKind())
}

func TestAFindingClearsOnlyItsRivals(t *testing.T) {
	down, hung, disk := finding.Check{Code: "down"}, finding.Check{Code: "hung"}, finding.Check{Code: "disk"}
	b, rivals := env.NewBoard(pb.ProblemKind_PROBLEM_KIND_SALT_MASTER), []finding.Check{down, hung}
	codes := func() (all []string) {
		for _, problem := range b.List() {
			all = append(all, problem.GetFinding().GetCode())
		}
		return all
	}
	b.Set(disk, errors.New("it is full"))
	b.SetAmong(rivals, hung, errors.New("it hangs"))
	b.SetAmong(rivals, down, errors.New("it is down"))
	assert.Equal(t, []string{"disk", "down"}, codes())
	b.SetAmong(rivals, hung, nil)
	assert.Equal(t, []string{"disk"}, codes())
}
